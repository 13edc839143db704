"""Find the header in a grid of cells, as text files and spreadsheets give them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import dropwhile, islice, tee
from pathlib import Path

from featurestore.datasets.readers.source import ReadOptions, Source, is_filled
from featurestore.errors import InputError, warn
from featurestore.util.names import LONGEST, slug

# A line number and its cells.
Record = tuple[int, list[str]]
SAMPLE = 100
_TITLE_ROWS = 20
_TOTAL = re.compile(r"(Grand )?Totals?:? [\d\s.,%$€£-]+", re.IGNORECASE)


def not_blank(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(map(str.strip, record[1])))


def known_names(cells: Sequence[str], expected: Collection[str]) -> int:
    return sum(len(cell) <= LONGEST and slug(cell) in expected for cell in cells)


def find_header(head: Sequence[Record], options: ReadOptions) -> int:
    """The header's index: the first row that names every column in use, unless one above has more familiar names."""
    if options.header_row:
        return next((index for index, (line, _) in enumerate(head) if line >= options.header_row), len(head) - 1)
    rows = [cells for _, cells in head]
    filled = [{column for column, cell in enumerate(cells) if cell.strip()} for cells in rows]
    width = max(Counter(map(len, rows)).items(), key=lambda item: item[::-1])[0]
    used = set().union(*(columns for columns, cells in zip(filled, rows, strict=True) if len(cells) == width))
    if len(used) > 2:
        used.discard(min(used))  # pandas and R leave the first column unnamed
    candidates = range(min(len(rows), _TITLE_ROWS))
    full = max(candidates, key=lambda index: len(filled[index] & used))
    known = [known_names(rows[index], options.expected) for index in candidates]
    if max(known) > max(1, known[full]):
        return known.index(max(known))
    return max(range(full + 1), key=lambda index: (known[index], index))


def from_grid(path: Path, records: Iterable[Record], options: ReadOptions) -> Source:
    """The table in a grid: its header, and the rows below that."""
    ahead, records = tee(records)
    head = list(islice(not_blank(ahead), SAMPLE + (options.header_row or 0)))
    if not head:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    index = find_header(head, options)
    line, header = head[index]
    if not options.header_row and not known_names(header, options.expected):
        _check_is_header(path, head[index], head[index + 1 :])
    if index:
        warn(f"{path}: the header is on line {line}, and what stands above it is skipped.")
    named = max(column for column, cell in enumerate(header, 1) if cell.strip())
    rest = dropwhile(lambda record: record[0] <= line, records)
    below = _without_last_blank_lines(rest) if options.keep_empty_rows else _without_total(path, not_blank(rest))
    rows = _rows(path, header, named, below, options.keep_empty_rows)
    return Source(path, header, rows)


def _check_is_header(path: Path, header: Record, below: Sequence[Record]) -> None:
    line, cells = header
    for column, cell in enumerate(cells):
        recurs = cell.strip() and any(row[column : column + 1] == [cell] and row != cells for _, row in below)
        if recurs or len(cell) > LONGEST or (column == 0 and re.fullmatch(r"\d+", cell)):
            raise InputError(
                f"{path}, line {line}: this looks like data, not like column names. Add a header row, "
                "or say where it is with --header-row N."
            )


def _without_last_blank_lines(records: Iterable[Record]) -> Iterator[Record]:
    """All records but the lines at a file's end that have no character, which editors leave there."""
    blank = 0
    for line, cells in records:
        if not cells:
            blank += 1
            continue
        yield from ((number, []) for number in range(line - blank, line))
        blank = 0
        yield line, cells


def _without_total(path: Path, records: Iterator[Record]) -> Iterator[Record]:
    """All records but a last one that sums the others: the word Total, empty cells, and numbers."""
    last: Record | None = None
    for record in records:
        if last:
            yield last
        last = record
    if last is None:
        return
    line, cells = last
    filled = [cell.strip() for cell in cells if cell.strip()]
    if 1 < len(filled) < len(cells) and _TOTAL.fullmatch(" ".join(filled)):
        warn(f"{path}, line {line} is a row of totals, and is skipped.")
    else:
        yield last


def _rows(
    path: Path, header: list[str], named: int, records: Iterable[Record], keep_empty_rows: bool
) -> Iterator[list[str]]:
    width = len(header)
    repeats = []
    for line, cells in records:
        if cells == header and named > 1:
            repeats.append(line)
            if keep_empty_rows:
                yield [""] * width
        elif len(cells) == width:
            yield cells
        elif not is_filled(cells) or (len(cells) >= named and not is_filled(cells[width:])):
            yield [*cells, *[""] * width][:width]
        else:
            noun = "cells" if len(cells) > 1 else "cell"
            raise InputError(
                f"{path}, line {line} has {len(cells)} {noun}, but the header has {named}.\n"
                "Repair that line: a cell with a separator or a line break needs double quotes. "
                "If the file is misread, give --separator or --header-row."
            )
    if repeats:
        more = f" So do {len(repeats) - 1:,} later lines." if len(repeats) > 1 else ""
        warn(f"{path}, line {repeats[0]} repeats the header, and is not read as data.{more}")
