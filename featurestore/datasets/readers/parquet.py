"""Parquet, with images as paths, as bytes, or as Hugging Face's {bytes, path}."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.datasets.readers.source import (
    BATCH_BYTES,
    BATCH_ROWS,
    ReadOptions,
    Row,
    Source,
    is_filled,
)
from featurestore.datasets.readers.values import TooDeep, as_cell
from featurestore.errors import InputError, reason_of


def read(path: Path, options: ReadOptions) -> Source:
    try:
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
        return Source(path, file.schema_arrow.names, _rows(path, file, options))
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(path, error) from error


def _rows(path: Path, file: pq.ParquetFile, options: ReadOptions) -> Iterator[Row]:
    size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    rows = batch_rows(size, file.metadata.num_rows)
    return rows_of(path, file.schema_arrow, file.iter_batches(rows, use_threads=False), options)


def batch_rows(size: int, rows: int) -> int:
    """How many rows to convert at a time, of a table with so many bytes and rows."""
    return min(BATCH_ROWS, 1 + BATCH_BYTES * rows // (size + 1))


def rows_of(
    path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], options: ReadOptions, kind: str = "Parquet"
) -> Iterator[Row]:
    readers = [_cell_reader(schema, name) for name in schema.names]
    try:
        for batch in batches:
            columns = (map(cell, column.to_pylist()) for cell, column in zip(readers, batch.columns, strict=True))
            rows = zip(*columns, strict=True)
            yield from rows if options.keep_empty_rows else filter(is_filled, rows)
    except (pa.ArrowException, OSError, UnicodeError, TooDeep) as error:
        raise _unreadable(path, error, kind) from error


def _cell_reader(schema: pa.Schema, column: str) -> Callable[[Any], str | bytes]:
    """Hugging Face stores a class as its number, with -1 for none, and keeps the names in the file's metadata."""
    with suppress(LookupError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        kind = schema.field(column).type
        if is_list := hasattr(kind, "value_field"):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
            kind = kind.value_type
        if feature["_type"] == "ClassLabel" and pa.types.is_integer(kind):
            names = dict(enumerate(feature["names"])) | {-1: ""}
            if is_list:
                return lambda numbers: as_cell(numbers and [names.get(number, number) for number in numbers])
            return lambda number: as_cell(names.get(number, number))
    return as_cell


def _unreadable(path: Path, error: Exception, kind: str = "Parquet") -> InputError:
    return InputError(f"{path} can't be read as {kind}: {reason_of(error)}.\nSave or download it again.")
