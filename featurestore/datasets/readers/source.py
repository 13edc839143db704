"""What every reader gives: column names, and rows of cells as they were typed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TextIO

from featurestore.datasets import limits
from featurestore.datasets.vocabulary import KNOWN
from featurestore.errors import InputError
from featurestore.util.names import slug

# Text, with "" for an empty cell, or an embedded image.
Row = Sequence[str | bytes]
IN_MEMORY = Path("<table>")  # for messages; its parent is the current folder, where image paths start
BATCH_ROWS = 2048
BATCH_BYTES = 16_000_000


@dataclass(frozen=True)
class ReadOptions:
    """The answers to what a file may leave open."""

    separator: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    quotes: bool = True
    expected: Collection[str] = field(default_factory=lambda: KNOWN)
    keep_empty_rows: bool = False


def is_filled(row: Row) -> bool:
    """Whether any cell holds more than white space."""
    return any(cell.strip() for cell in row)


class Source:
    """One table, as a reader returns it. `head` is its first rows; `batches` goes through all of them, once.

    Each row has a cell per column: text, with "" for an empty cell, or an image's bytes.
    """

    def __init__(self, path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
        if len(columns) > limits.COLUMNS:
            raise InputError(
                f"{path} is over the limit of {limits.COLUMNS:,} columns. Remove those that aren't needed."
            )
        self.path = path
        self.columns = column_names(path, columns)
        self.typed = dict(zip(self.columns, columns, strict=True))  # each column's name in the file
        self.split: str | None = None
        self.folder = path if path.is_dir() else path.parent
        self.rows_read = 0
        self.image_ids: str | None = None  # the column whose ids stand for images, in the column `image`
        rest = self._batched(rows)
        self.head = next(rest, [])
        if not self.head:
            raise InputError(f"{path} has no rows. Check that it is the right file.")
        self.batches: Iterator[list[Row]] = chain([self.head], rest)

    def drop_empty_rows(self) -> None:
        """Take the rows that have no filled cell out of `batches`."""
        filled = (list(filter(is_filled, batch)) for batch in self.batches)
        self.batches = filter(None, filled)

    def show_as_images(self, column: str) -> None:
        """Take a column's cells for the names of images, and repeat them in the column `image`."""
        self.image_ids = column
        if column != "image":
            at = self.columns.index(column)
            self.columns.append("image")
            self.head = [[*row, row[at]] for row in self.head]
            self.batches = ([[*row, row[at]] for row in batch] for batch in self.batches)

    def _batched(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        batch: list[Row] = []
        total = 0
        for number, row in enumerate(rows, 1):
            size = sum(map(len, row))
            if size > limits.CELL_CHARACTERS:
                self._check_cells(number, row)
            batch.append(row)
            total += size
            if len(batch) == BATCH_ROWS or total > BATCH_BYTES:
                yield batch
                batch = []
                total = 0
        if batch:
            yield batch

    def _check_cells(self, number: int, row: Row) -> None:
        for column, cell in zip(self.columns, row, strict=True):
            limit, unit = (
                (limits.CELL_CHARACTERS, "characters") if isinstance(cell, str) else (limits.IMAGE_BYTES, "bytes")
            )
            if len(cell) > limit:
                raise InputError(
                    f"{self.path}, row {number}: {column!r} is over the limit of {limit:,} {unit}. Shorten that cell."
                )


Opener = Callable[[ReadOptions], Source]  # a table that is no file of ours


def column_names(path: Path, header: Sequence[str]) -> list[str]:
    """Slugged names, with column_N for a column that has none."""
    typed: dict[str, str] = {}
    for number, cell in enumerate(header, 1):
        name = slug(cell) or f"column_{number}"
        if name in typed:
            raise InputError(f"{path} has two columns called {name!r}: {typed[name]!r} and {cell!r}. Rename one.")
        typed[name] = cell
    return list(typed)


@contextmanager
def open_text(path: Path, options: ReadOptions) -> Iterator[TextIO]:
    """Open a text file, whatever its line endings. A decoding error, here or later, names the fix."""
    try:
        with path.open(encoding=options.encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {options.encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding: "
            "--encoding cp1252 for Windows, --encoding utf-16 for Excel's Unicode text."
        ) from error


def lines(path: Path, options: ReadOptions) -> Iterator[str]:
    with open_text(path, options) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS), ""), 1):
            if len(line) == limits.LINE_CHARACTERS:
                raise InputError(f"{path}, line {number} is over the limit of {len(line):,} characters. Split it.")
            if "\0" in line:
                raise InputError(
                    f"{path}, line {number} holds a NUL character. Remove it, or give --encoding 'utf-16-le'."
                )
            yield line
