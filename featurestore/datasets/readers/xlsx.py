"""Excel workbooks."""

import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from featurestore.errors import InputError, suggest

from .. import limits
from .header import SAMPLE, Record, from_grid, known_names, not_blank
from .source import ReadOptions, Source
from .values import as_text

log = logging.getLogger(__name__)

_FILLED_CELL = re.compile(rb"""c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^<>]*(?<!/)>""")


def read(path: Path, options: ReadOptions) -> Source:
    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _sheet(path, workbook, options)
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} can't be read as a workbook: {error}. Save it again as .xlsx, with no password."
        ) from error
    return from_grid(path, _records(sheet), options)


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    rows = sheet.iter_rows() if sheet.height else ()
    return ((line, [as_text(cell) for cell in row]) for line, row in enumerate(rows, 1))


def _sheet(path: Path, workbook: CalamineWorkbook, options: ReadOptions) -> CalamineSheet:
    """The named sheet, or else the only one with cells, or else the only one with a familiar header."""
    names = workbook.sheet_names
    if options.sheet is not None:
        if options.sheet not in names:
            raise InputError(f"{path} has no sheet {options.sheet!r}. {suggest(options.sheet, names)}")
        return workbook.get_sheet_by_name(options.sheet)
    if len(names) > 1:
        heads = {name: list(islice(not_blank(_records(workbook.get_sheet_by_name(name))), SAMPLE)) for name in names}
        filled = [name for name in names if heads[name]] or names[:1]
        names = [name for name in filled if any(known_names(cells, options.expected) > 1 for _, cells in heads[name])]
        if len(names := names or filled) > 1:
            raise InputError(f"{path} has several tables. Name one with --sheet: {', '.join(names)}.")
        if len(filled) > 1:
            log.info("%s: the table is the sheet %r. --sheet names another.", path, names[0])
    return workbook.get_sheet_by_name(names[0])


def _check_size(path: Path) -> None:
    """Calamine holds a sheet as one dense grid, so a single stray cell in a far corner would take all memory."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > limits.DOCUMENT_BYTES:
            raise InputError(f"{path} unpacks to over the limit of {limits.DOCUMENT_BYTES:,} bytes. Save it as CSV.")
        for part in parts:
            if "sheet" in part.filename and _grid_cells(archive.read(part)) > limits.SHEET_CELLS:
                raise InputError(
                    f"{path} has a sheet that spans over the limit of {limits.SHEET_CELLS:,} cells. "
                    "Delete stray cells far from the table, or save it as CSV."
                )


def _grid_cells(xml: bytes) -> int:
    columns, rows = set(), 0
    for cell in _FILLED_CELL.finditer(xml):
        columns.add(cell[1])
        rows = max(rows, int(cell[2]))
    numbers = (reduce(lambda number, letter: number * 26 + letter - ord("A") + 1, name, 0) for name in columns)
    return rows * max(numbers, default=0)
