"""Excel workbooks."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from featurestore.datasets import limits
from featurestore.datasets.readers.header import SAMPLE, Record, from_grid, known_names, not_blank
from featurestore.datasets.readers.source import ReadOptions, Source
from featurestore.datasets.readers.values import as_text
from featurestore.errors import InputError, reason_of, suggest, warn

_FILLED_CELL = re.compile(rb"""c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,9})["'][^<>]*(?<!/)>""")


def read(path: Path, options: ReadOptions) -> Source:
    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            grid = _grid(workbook, _sheet_name(path, workbook, options))
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} can't be read as a workbook: {reason_of(error)}. Save it again as a plain .xlsx."
        ) from error
    return from_grid(path, _records(grid), options)


def _grid(workbook: CalamineWorkbook, name: str, rows: int | None = None) -> list[list[Any]]:
    """A sheet's cells. A cell that is merged down several rows counts for each of them."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    grid = sheet.to_python(skip_empty_area=False, nrows=rows)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid


def _records(grid: list[list[Any]]) -> Iterator[Record]:
    return ((line, [as_text(cell) for cell in row]) for line, row in enumerate(grid, 1))


def _sheet_name(path: Path, workbook: CalamineWorkbook, options: ReadOptions) -> str:
    """The named sheet, or else the only one with cells, or else the only one with a familiar header."""
    names = workbook.sheet_names
    if options.sheet is not None and options.sheet not in names:
        raise InputError(f"{path} has no sheet {options.sheet!r}. {suggest(options.sheet, names)}")
    if options.sheet or len(names) == 1:
        return options.sheet or names[0]
    heads = {name: list(not_blank(_records(_grid(workbook, name, SAMPLE)))) for name in names}
    filled = [name for name in names if heads[name]] or names[:1]
    familiar = [name for name in filled if any(known_names(cells, options.expected) > 1 for _, cells in heads[name])]
    tables = familiar or filled
    if len(tables) != 1:
        raise InputError(f"{path} has {len(tables)} tables. Name one with --sheet: {', '.join(tables)}.")
    if len(filled) > 1:
        warn(f"{path}: only the sheet {tables[0]!r} is read. --sheet names another.")
    return tables[0]


def _check_size(path: Path) -> None:
    """Refuse a huge workbook. Calamine holds a sheet as a dense grid, so one stray cell could take all memory."""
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
    columns = set()
    rows = 0
    for cell in _FILLED_CELL.finditer(xml):
        columns.add(cell[1])
        rows = max(rows, int(cell[2]))
    numbers = (reduce(lambda number, letter: number * 26 + letter - ord("A") + 1, name, 0) for name in columns)
    return rows * max(numbers, default=0)
