"""Copy rows into a temporary Parquet file a batch at a time, so that no table's texts are ever in memory whole."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_digest

from featurestore.datasets import digests, limits
from featurestore.datasets.images.finding import ImageFolder
from featurestore.datasets.images.locations import image_location
from featurestore.datasets.ingest.not_text import is_binary
from featurestore.datasets.readers.source import Row, Source
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, parquet_writer, schema, to_arrow
from featurestore.errors import InputError
from featurestore.util.files import Scratch
from featurestore.util.names import split_name
from featurestore.util.progress import progress_bar

_LONGEST = {"id": limits.ID_CHARACTERS, "label": limits.LABEL_CELL_CHARACTERS}


class _Scratch(Scratch):
    """Opens a temporary Parquet file."""

    def __call__(self) -> pa.NativeFile:
        return pa.OSFile(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (pa.OSFile, self.path)


def spool(batches: Iterable[pa.Table], roles: Roles) -> Table:
    """Write batches to a temporary file, and return it as a table."""
    scratch = _Scratch()
    with parquet_writer(scratch.path, roles.stored_columns()) as writer, progress_bar("Reading", None) as bar:
        for batch in batches:
            writer.write_table(batch)
            bar.update(len(batch))
    return Table(scratch)


def stored_batches(source: Source, roles: Roles, image_folder: ImageFolder | None) -> Iterator[pa.Table]:
    """A source's rows in the stored layout. Image files get their digests later, all together."""
    folder = str(image_folder.path if image_folder else source.folder.expanduser().resolve())
    for batch in source.batches:
        yield _Batch(source, batch).stored(roles, folder)
        source.rows_read += len(batch)


class _Batch:
    def __init__(self, source: Source, rows: Sequence[Row]) -> None:
        self._source = source
        self._blank = [""] * len(rows)
        self._columns: dict[str | None, Sequence[Any]] = dict(zip(source.columns, zip(*rows, strict=True), strict=True))

    def stored(self, roles: Roles, folder: str) -> pa.Table:
        columns: dict[str, Any] = {
            "id": self._keys("id", roles.id, required=True),
            "split": self._splits(roles.split),
            "label": self._keys("label", roles.label),
            "group": [digests.shortened(group) for group in self._keys("group", roles.group)],
        }
        for name in roles.text:
            texts = [None if not text or text.isspace() else text for text in self._texts(name)]
            columns |= {f"text:{name}": texts, f"digest:{name}": to_arrow(digests.of_texts(texts))}
        for name in roles.image:
            cells = self._columns.get(name, self._blank)
            embedded = [cell if isinstance(cell, bytes) else None for cell in cells]
            paths = [
                image_location(cell.strip(), folder) if isinstance(cell, str) and cell.strip() else None
                for cell in cells
            ]
            found = digests.as_array(data and xxh3_128_digest(data) for data in embedded)
            columns |= {f"path:{name}": paths, f"bytes:{name}": embedded, f"digest:{name}": to_arrow(found)}
        for name in roles.kept:
            columns[f"column:{name}"] = list(map(_kept_cell, self._columns.get(name, self._blank)))
        return pa.table(columns, schema(roles.stored_columns()))

    def _texts(self, column: str | None) -> list[str]:
        try:
            return [
                cell.decode() if isinstance(cell, bytes) else cell for cell in self._columns.get(column, self._blank)
            ]
        except UnicodeError as error:
            problem = f"The column {column!r} of {self._source.path} holds bytes that are not text."
            raise InputError(f"{problem} If they are images, name it with --image.") from error

    def _keys(self, role: str, column: str | None, required: bool = False) -> list[str]:
        keys = [text.strip() for text in self._texts(column)]
        if required and column and not all(keys):
            raise self._error(
                keys.index(""), f"{column!r} is empty. Fill it in, or give --{role} '' to ignore the column"
            )
        longest = max(keys, key=len)
        if role in _LONGEST and len(longest) > _LONGEST[role]:
            problem = f"the {role} is over the limit of {_LONGEST[role]:,} characters. Give another --{role}"
            raise self._error(keys.index(longest), problem)
        return keys

    def _splits(self, column: str | None) -> list[str]:
        if self._source.split or column not in self._columns:
            return [self._source.split or ""] * len(self._blank)
        typed = self._keys("split", column, required=True)
        names = {}
        for spelling in dict.fromkeys(typed):
            try:
                names[spelling] = split_name(spelling)
            except InputError as error:
                raise self._error(typed.index(spelling), str(error).rstrip(".")) from error
        return [names[spelling] for spelling in typed]

    def _error(self, index: int, problem: str) -> InputError:
        return InputError(f"{self._source.path}, row {self._source.rows_read + index + 1}: {problem}.")


def _kept_cell(cell: str | bytes) -> str:
    if isinstance(cell, str):
        return cell.strip()
    return "" if is_binary(cell) else cell.decode(errors="replace").strip()
