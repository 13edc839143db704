"""Excel workbooks."""

import re
import zipfile
import zlib
from functools import reduce
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from featurestore.errors import InputError, suggest

from .. import limits
from .header import from_grid
from .source import ReadOptions, Source
from .values import as_text

_FILLED_CELL = re.compile(rb"""c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^<>]*(?<!/)>""")


def read(path: Path, options: ReadOptions) -> Source:
    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _sheet(path, workbook, options.sheet)
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} can't be read as a workbook: {error}. Save it again as .xlsx, with no password."
        ) from error
    records = ((line, [as_text(cell) for cell in row]) for line, row in enumerate(sheet.iter_rows(), 1))
    return from_grid(path, records, options)


def _sheet(path: Path, workbook: CalamineWorkbook, wanted: str | None) -> CalamineSheet:
    names = workbook.sheet_names
    if wanted is None:
        filled = [name for name in names if workbook.get_sheet_by_name(name).height] if len(names) > 1 else names
        if len(filled) != 1:
            raise InputError(f"{path} has {len(filled)} sheets with cells. Name one with --sheet: {', '.join(names)}.")
        wanted = filled[0]
    if wanted not in names:
        raise InputError(f"{path} has no sheet {wanted!r}. {suggest(wanted, names)}")
    return workbook.get_sheet_by_name(wanted)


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
