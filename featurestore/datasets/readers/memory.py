"""Tables in memory: whatever `pyarrow.table` takes, such as a pandas DataFrame."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurestore.datasets.readers.parquet import rows_of
from featurestore.datasets.readers.source import BATCH_ROWS, ReadOptions, Source
from featurestore.errors import InputError, reason_of
from featurestore.util.names import usual_split

NAME = Path("<table>")  # for messages; its parent is the current folder, where image paths start


def to_table(data: Any) -> pa.Table:
    try:
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        reason = reason_of(ValueError("; ".join(map(str, error.args))))  # Arrow names the column in a second argument
        raise InputError(
            f"This {type(data).__name__} can't be read as a table: {reason}.\n"
            "Give a path, or a table whose columns each hold one type."
        ) from error


def holds_columns(given: Mapping[str, Any]) -> bool:
    """Whether a mapping is {column: cells}, rather than {split: paths or a table}."""
    if not all(key and not usual_split(key) and _is_column(value) for key, value in given.items()):
        return False
    return any(len(cells) and not _is_path(next(iter(cells))) for cells in given.values())


def read(table: pa.Table, options: ReadOptions) -> Source:
    rows = rows_of(NAME, table.schema, table.to_batches(BATCH_ROWS), options)
    return Source(NAME, table.column_names, rows)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | pa.Array | pa.ChunkedArray) or getattr(value, "ndim", None) == 1


def _is_path(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, os.PathLike)
    endings = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", "/")
    return cell.lower().endswith(endings) or os.path.isdir(cell)  # noqa: PTH112 - pathlib raises on long texts
