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
    rows = min(BATCH_ROWS, 1 + BATCH_BYTES * file.metadata.num_rows // (size + 1))
    return rows_of(path, file.schema_arrow, file.iter_batches(rows, use_threads=False), options)


def rows_of(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], options: ReadOptions) -> Iterator[Row]:
    readers = [_cell_reader(schema, name) for name in schema.names]
    try:
        for batch in batches:
            columns = (map(cell, column.to_pylist()) for cell, column in zip(readers, batch.columns, strict=True))
            rows = zip(*columns, strict=True)
            yield from rows if options.keep_empty_rows else filter(is_filled, rows)
    except (pa.ArrowException, OSError, UnicodeError, TooDeep) as error:
        raise _unreadable(path, error) from error


def _cell_reader(schema: pa.Schema, column: str) -> Callable[[Any], str | bytes]:
    """Hugging Face stores a class as its number, with -1 for none, and keeps the names in the file's metadata."""
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        if feature["_type"] == "ClassLabel" and pa.types.is_integer(schema.field(column).type):
            names = dict(enumerate(feature["names"])) | {-1: ""}
            return lambda number: as_cell(names.get(number, number))
    return as_cell


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} can't be read as Parquet: {reason_of(error)}.\nSave or download it again.")
