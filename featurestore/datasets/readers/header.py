"""Find the header in a grid of cells, as text files and spreadsheets give them."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from featurestore.errors import InputError

from ..names import LONGEST, slug
from .source import ReadOptions, Source, column_names

log = logging.getLogger(__name__)

# A line number and its cells.
Record = tuple[int, list[str]]
SAMPLE = 100
_TITLE_ROWS = 20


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
    rest = not_blank(records)
    head = list(islice(rest, SAMPLE + (options.header_row or 0)))
    if not head:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    index = find_header(head, options)
    line, header = head[index]
    if not options.header_row and not known_names(header, options.expected):
        _check_is_header(path, head[index], head[index + 1 :])
    if index:
        log.info("%s: the header is on line %d, and what stands above it is left out.", path, line)
    named = max(column for column, cell in enumerate(header, 1) if cell.strip())
    rows = _rows(path, header, named, chain(head[index + 1 :], rest))
    return Source(path, column_names(path, header), rows)


def _check_is_header(path: Path, header: Record, below: Sequence[Record]) -> None:
    line, cells = header
    for column, cell in enumerate(cells):
        recurs = cell.strip() and any(row[column : column + 1] == [cell] and row != cells for _, row in below)
        if recurs or len(cell) > LONGEST or (column == 0 and re.fullmatch(r"\d+", cell)):
            raise InputError(
                f"{path}, line {line}: this looks like data, not like column names. Add a header row, "
                "or say where it is with --header-row N."
            )


def _rows(path: Path, header: list[str], named: int, records: Iterable[Record]) -> Iterator[list[str]]:
    width = len(header)
    for line, cells in records:
        if cells == header and named > 1:
            log.info("%s, line %d repeats the header, and is left out.", path, line)
        elif len(cells) == width:
            yield cells
        elif len(cells) >= named and not any(map(str.strip, cells[width:])):
            yield [*cells, *[""] * width][:width]
        else:
            raise InputError(
                f"{path}, line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {named}.\n"
                "Mend that line: a cell with a separator or a line break needs double quotes. "
                "If the file is misread, give --separator or --header-row."
            )
