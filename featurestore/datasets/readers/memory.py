"""Tables in memory: a list of dicts, a dict of columns, a DataFrame, or whatever else `pyarrow.table` takes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from PIL import Image

from featurestore.datasets.images.decoding import lossless_bytes
from featurestore.datasets.readers import hugging_face
from featurestore.datasets.readers.parquet import batch_rows, rows_of
from featurestore.datasets.readers.source import IN_MEMORY, ReadOptions, Row, Source, is_filled
from featurestore.datasets.readers.values import TooDeep, as_cell, whole_characters
from featurestore.datasets.vocabulary import IMAGE_ENDINGS
from featurestore.errors import InputError, reason_of
from featurestore.util.names import usual_split

_REFUSED_BY_ARROW = (pa.ArrowException, TypeError, ValueError, OverflowError)


def holds_columns(given: Mapping[str, Any]) -> bool:
    """Whether a mapping is {column: cells}, rather than {split: paths or a table}."""
    if not all(key and not usual_split(str(key)) and _is_column(value) for key, value in given.items()):
        return False
    return any(len(cells) and _is_cell(next(iter(cells))) for cells in given.values())


def holds_rows(given: Sequence[Any]) -> bool:
    """Whether a list is of {column: cell}, rather than of paths or tables."""
    if not given or not all(isinstance(row, Mapping) for row in given):
        return False
    return not all(_is_column(value) or hugging_face.is_dataset(value) for value in given[0].values())


def read(data: Any, options: ReadOptions) -> Source:
    if hugging_face.is_dataset(data):
        return hugging_face.read_dataset(data, IN_MEMORY, options)
    if isinstance(data, list):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    try:
        table = pa.table(data)
    except _REFUSED_BY_ARROW as error:
        return _read_objects(data, options, error)
    batches = table.to_batches(batch_rows(table.nbytes, len(table)))
    return Source(IN_MEMORY, table.column_names, rows_of(IN_MEMORY, table.schema, batches, options))


def _read_objects(data: Any, options: ReadOptions, refusal: Exception) -> Source:
    """A table that Arrow refuses, as it does PIL images or a number among texts, read a cell at a time."""
    if any(getattr(getattr(data, "index", None), "names", ())):
        data = data.reset_index()  # Arrow makes a column of a DataFrame's named index too
    columns = list(data.items()) if hasattr(data, "items") else []
    if not columns or not all(_is_column(cells) for _, cells in columns):
        reason = reason_of(ValueError("; ".join(map(str, refusal.args))))  # Arrow names the column in a second argument
        raise InputError(
            f"This {type(data).__name__} can't be read as a table: {reason}.\n"
            "Give a path, a DataFrame, a list of dicts, or a dict of columns."
        ) from refusal
    if len({len(cells) for _, cells in columns}) > 1:
        lengths = ", ".join(f"{name} {len(cells):,}" for name, cells in columns[:20])
        raise InputError(f"The table's columns differ in length: {lengths}. Give each a cell for every row.")
    names = [str(name) for name, _ in columns]
    rows = _rows(names, [_values(cells) for _, cells in columns])
    return Source(IN_MEMORY, names, rows if options.keep_empty_rows else filter(is_filled, rows))


def _values(cells: Any) -> Iterable[Any]:
    """A column's values, as Arrow gives them where it can, so that they don't depend on the other columns."""
    with suppress(*_REFUSED_BY_ARROW):
        return (cells if isinstance(cells, pa.ChunkedArray) else pa.array(cells, from_pandas=True)).to_pylist()
    if hasattr(cells, "isna"):
        return (None if missing else cell for cell, missing in zip(cells, cells.isna(), strict=True))
    return cells


def _rows(names: list[str], columns: list[Iterable[Any]]) -> Iterator[Row]:
    for number, values in enumerate(zip(*columns, strict=True), 1):
        row = []
        for name, value in zip(names, values, strict=True):
            try:
                row.append(whole_characters(IN_MEMORY, number, _cell(value)))
            except (TooDeep, OSError, ValueError) as error:
                raise InputError(f"Row {number} of the column {name!r} can't be read: {reason_of(error)}.") from error
        yield row


def _cell(value: Any) -> str | bytes:
    if isinstance(value, Image.Image):
        return lossless_bytes(value, compress=True)
    if getattr(value, "ndim", 0) > 1:
        raise ValueError("it is an array. If it is a picture, make it a PIL image")
    if type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__:
        raise ValueError(f"its type is {type(value).__name__}. Give a text, a number, a list, a path or a PIL image")
    if isinstance(value, set | frozenset | tuple):
        return as_cell(list(value) if isinstance(value, tuple) else sorted(value, key=str))
    return as_cell(value.tolist() if hasattr(value, "tolist") else value)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range | pa.Array | pa.ChunkedArray) or getattr(value, "ndim", None) == 1


def _is_cell(first: Any) -> bool:
    """Whether a list's first item is a cell, rather than a split's first row or file."""
    if isinstance(first, Mapping):
        return first.keys() == {"bytes", "path"}  # how Hugging Face stores an image
    return not _is_path(first)


def _is_path(cell: Any) -> bool:
    if not isinstance(cell, str | os.PathLike):
        return False
    endings = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".gz", ".bz2", ".xz", ".zip", "/")
    if isinstance(cell, os.PathLike):
        return not os.fspath(cell).lower().endswith(IMAGE_ENDINGS)
    return cell.lower().endswith(endings) or os.path.isdir(cell)  # noqa: PTH112 - pathlib raises on long texts
