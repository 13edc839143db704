"""A dataset's rows: a Parquet file that is read a column or a row group at a time."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.datasets import digests

DIGEST = pa.binary(digests.SIZE)
_CACHED_GROUPS = 24


class Table:
    """The file's rows (all, or those in `kept`), with some columns replaced by those in `changed`."""

    def __init__(
        self,
        open_file: Callable[[], pa.NativeFile],
        changed: Mapping[str, pa.Array] | None = None,
        kept: np.ndarray | None = None,
    ) -> None:
        self._open_file = open_file
        self._changed = dict(changed or {})
        self._kept = kept
        self._file = pq.ParquetFile(open_file(), pre_buffer=False)
        layout = self._file.metadata
        self._starts = np.cumsum([0, *(layout.row_group(group).num_rows for group in range(layout.num_row_groups))])
        self._columns = dict(self._changed)
        self._locks: dict[int, threading.Lock] = {}
        self._group = lru_cache(_CACHED_GROUPS)(self._read_group)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._open_file, self._changed, self._kept)

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._kept is None else len(self._kept)

    @property
    def names(self) -> list[str]:
        return self._file.schema_arrow.names

    def column(self, name: str) -> pa.Array:
        """A whole column, which stays in memory: for ids, labels, paths and digests, not for texts."""
        if name not in self._columns:
            with self._lock():
                whole = self._file.read([name], use_threads=False)[name].combine_chunks()
            self._columns[name] = whole if self._kept is None else whole.take(self._kept)
        return self._columns[name]

    def read(self, name: str) -> pa.Array:
        """A whole column of any size, with "" for an empty cell. It is not kept in memory."""
        parts = [batch[name].cast(pa.large_string()).combine_chunks() for batch in self.batches([name])]
        return pa.concat_arrays(parts).fill_null("")

    def strings(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A column as an array of Python strings, since NumPy's own would pad each to the longest."""
        cells = self.column(name) if rows is None else self.column(name).take(_indices(rows))
        if name == "id":  # they hardly repeat, so there is nothing to share
            return np.fromiter(cells.to_pylist(), object, len(cells))
        values, codes = factorize(cells)
        return np.array(values, dtype=object)[codes]

    def digests(self, column: str) -> np.ndarray:
        if f"column:{column}" in self.names:  # a kept column stores none
            return self.kept_digests([column])
        values = self.column(f"digest:{column}")
        return np.frombuffer(values.buffers()[1] or b"", "S16", len(values), values.offset * digests.SIZE)

    def text_digests(self, name: str) -> np.ndarray:
        """A digest of each value of a short column, such as id or label."""
        values, codes = factorize(self.column(name))
        return digests.of_texts(values)[codes]

    def kept_digests(self, columns: Sequence[str]) -> np.ndarray:
        """One digest per row of some kept columns together."""
        import pyarrow.compute as pc

        batches = self.batches([f"column:{column}" for column in columns])
        lines = (pc.binary_join_element_wise(*batch.columns, "\x1f").to_pylist() for batch in batches)
        return np.concatenate([digests.of_texts(each) for each in lines])

    def take(self, name: str, rows: np.ndarray) -> list[Any]:
        """Some cells of a column, reading only the row groups that hold them."""
        if name in self._columns:
            return self._columns[name].take(_indices(rows)).to_pylist()
        stored = rows if self._kept is None else self._kept[rows]
        groups = np.searchsorted(self._starts, stored, side="right") - 1
        values: list[Any] = [None] * len(rows)
        for group in np.unique(groups).tolist():
            places = np.flatnonzero(groups == group)
            cells = self._group(name, group).take(_indices(stored[places] - self._starts[group])).to_pylist()
            for place, cell in zip(places.tolist(), cells, strict=True):
                values[place] = cell
        return values

    def replacing(self, columns: Mapping[str, Sequence[str | None] | np.ndarray | pa.Array]) -> "Table":
        changed = {name: to_arrow(values) for name, values in columns.items()}
        return Table(self._open_file, self._changed | changed, self._kept)

    def keeping(self, wanted: np.ndarray) -> "Table":
        """The rows where `wanted` is true."""
        rows = np.flatnonzero(wanted)
        changed = {name: values.take(rows) for name, values in self._changed.items()}
        return Table(self._open_file, changed, rows if self._kept is None else self._kept[rows])

    def batches(self, names: Sequence[str]) -> Iterator[pa.Table]:
        done = 0
        unchanged = [name for name in names if name not in self._changed]
        for group, start in enumerate(self._starts[:-1]):
            with self._lock():
                batch = self._file.read_row_group(group, unchanged, use_threads=False)
            count = int(self._starts[group + 1] - start)
            if self._kept is not None:
                first, last = np.searchsorted(self._kept, self._starts[group : group + 2])
                count = int(last - first)
                batch = batch.take(self._kept[first:last] - start) if unchanged else batch
            if count:
                changed = {name: values.slice(done, count) for name, values in self._changed.items()}
                yield pa.table({name: changed[name] if name in changed else batch[name] for name in names})
            done += count

    def write(self, file: BinaryIO, names: Sequence[str]) -> None:
        with parquet_writer(file, names) as writer:
            for batch in self.batches(names):
                writer.write_table(batch)

    def _read_group(self, name: str, group: int) -> pa.ChunkedArray:
        with self._lock():
            return self._file.read_row_group(group, [name], use_threads=False)[name]

    def _lock(self) -> threading.Lock:
        # One per process: a fork may copy a lock while it is held.
        return self._locks.setdefault(os.getpid(), threading.Lock())


def _indices(rows: np.ndarray) -> pa.Array:
    """Positions as Arrow's own array. Given NumPy's, it would import pandas, which takes longer than a search."""
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.ascontiguousarray(rows, np.int64))])


def schema(names: Sequence[str]) -> pa.Schema:
    types = {"digest": DIGEST, "bytes": pa.binary()}
    return pa.schema([(name, types.get(name.partition(":")[0], pa.string())) for name in names])


def parquet_writer(file: BinaryIO | str, names: Sequence[str]) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        file, schema(names), compression="snappy", use_dictionary=["split", "label"], write_statistics=False
    )


def to_arrow(values: Sequence[str | None] | np.ndarray | pa.Array) -> pa.Array:
    """Strings, or an S16 array of digests, as a column."""
    if isinstance(values, np.ndarray) and values.dtype == "S16":
        return pa.Array.from_buffers(DIGEST, len(values), [None, pa.py_buffer(values.tobytes())])
    return values if isinstance(values, pa.Array) else pa.array(values, pa.string())


def value_counts(column: pa.Array) -> dict[str, int]:
    """How many rows have each distinct value."""
    values, codes = factorize(column)
    return dict(zip(values, np.bincount(codes).tolist(), strict=True))


def factorize(column: pa.Array) -> tuple[list[Any], np.ndarray]:
    """A column's distinct values, and for each row the index of its value."""
    encoded = column.dictionary_encode(null_encoding="encode")
    codes = encoded.indices
    return encoded.dictionary.to_pylist(), np.frombuffer(codes.buffers()[1] or b"", np.int32, len(codes))
