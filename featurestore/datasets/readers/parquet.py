"""Parquet, with images as paths, as bytes, or as Hugging Face's {bytes, path}."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import InputError

from .source import BATCH_BYTES, BATCH_ROWS, ReadOptions, Row, Source, column_names
from .values import TooDeep, as_cell


def read(path: Path, options: ReadOptions) -> Source:
    try:
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
        return Source(path, column_names(path, file.schema_arrow.names), _rows(path, file))
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(path, error) from error


def _rows(path: Path, file: pq.ParquetFile) -> Iterator[Row]:
    size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    rows = min(BATCH_ROWS, 1 + BATCH_BYTES * file.metadata.num_rows // (size + 1))
    try:
        for batch in file.iter_batches(rows, use_threads=False):
            columns = (map(as_cell, column.to_pylist()) for column in batch.columns)
            yield from filter(any, zip(*columns, strict=True))
    except (pa.ArrowException, OSError, UnicodeError, TooDeep) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> InputError:
    reason = str(error).partition("\n")[0].rstrip(".")
    return InputError(f"{path} can't be read as Parquet: {reason}.\nSave or download it again.")
