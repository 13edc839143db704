"""Uncompressed Zarr v3 arrays, chunked by rows. Chunks are read and written directly, each against its digest."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore.store.io.blocks import Piece, grouped, rebatch
from featurestore.store.io.documents import DamagedFileError, Document, digest, well_formed
from featurestore.store.io.publishing import Reservation
from featurestore.store.io.root import METADATA
from featurestore.store.io.storage import Data

CHUNK_BYTES = 1 << 20
MOST_CHUNKS_IN_A_TASK = 32
STRING_BYTES = 32  # a guess, only used to size the chunks of ids
HOW_TO_REPAIR = "Run `fstore verify`, then `fstore materialize` or `fstore import` to repair it."
_NUMPY_TYPES = {"float32": "<f4", "float16": "<f2", "int32": "<i4", "int64": "<i8", "uint8": "u1", "string": "O"}
_FILL_VALUES = {"float32": "NaN", "float16": "NaN", "int32": 0, "int64": 0, "uint8": 0, "string": ""}


@dataclass
class Array:
    reservation: Reservation
    name: str
    data_type: str
    shape: tuple[int, ...]
    chunk_rows: int
    chunks: list[str]  # their digests

    @classmethod
    def described(cls, reservation: Reservation, name: str, entry: Document) -> "Array":
        array = cls(reservation, name, entry["data_type"], tuple(entry["shape"]), entry["chunk_rows"], entry["chunks"])
        if not all(type(size) is int and 0 <= size < 1 << 40 for size in (*array.shape, array.chunk_rows)):
            raise ValueError("not a shape")
        if array.chunk_rows * array.row_bytes > 64 * CHUNK_BYTES or len(array.chunks) != array.chunk_count:
            raise ValueError("the chunks don't fit the shape")
        return array

    @classmethod
    def write(
        cls, reservation: Reservation, name: str, data_type: str, shape: tuple[int, ...], blocks: Iterable[np.ndarray]
    ) -> "Array":
        """Write the chunks of an array from its rows, which come in order in blocks of any size."""
        array = cls(reservation, name, data_type, shape, 1, [])
        array.chunk_rows = max(1, CHUNK_BYTES // max(1, array.row_bytes))
        # Zarr pads the last chunk, so equal chunks waste the least.
        array.chunk_rows = -(-shape[0] // array.chunk_count) if shape[0] else 1
        array.chunks = list(reservation.storage.map(array._write_chunk, enumerate(rebatch(blocks, array.chunk_rows))))
        return array

    @property
    def row_bytes(self) -> int:
        size = STRING_BYTES if self.data_type == "string" else np.dtype(_NUMPY_TYPES[self.data_type]).itemsize
        return size * (self.shape[1] if len(self.shape) > 1 else 1)

    @property
    def chunk_count(self) -> int:
        return -(-self.shape[0] // self.chunk_rows)

    def describe(self) -> Document:
        return {"data_type": self.data_type, "shape": self.shape, "chunk_rows": self.chunk_rows, "chunks": self.chunks}

    def metadata_file(self) -> tuple[str, bytes]:
        strings = {"name": "vlen-utf8", "configuration": {}}
        numbers = {"name": "bytes", "configuration": {"endian": "little"}}
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": (self.chunk_rows, *self.shape[1:])}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": _FILL_VALUES[self.data_type],
            "codecs": [strings if self.data_type == "string" else numbers],
        }
        return f"{self.name}/{METADATA}", json.dumps(metadata).encode()

    def chunk_file(self, index: int) -> str:
        return f"{self.name}/c.{index}" + ".0" * (len(self.shape) - 1)

    def read(self) -> np.ndarray:
        chunks = self.reservation.storage.map_small(self._read_chunk, range(self.chunk_count))
        return np.concatenate([self._empty(0), *chunks])[: self.shape[0]]

    def read_rows(self, positions: np.ndarray, out: np.ndarray, places: np.ndarray) -> None:
        """Do `out[places] = array[positions]` for ascending places, reading each chunk once."""
        size = self.chunk_rows
        # Rows that follow each other, both here and in `out`, share a number.
        runs = np.r_[0, (np.diff(positions) != 1) | (np.diff(places) != 1)].cumsum()

        def read(group: tuple[int, np.ndarray]) -> None:
            index, members = group
            if len(members) == size and runs[members[0]] == runs[members[-1]]:
                start = places[members[0]]
                self._read_chunk(index, out[start : start + size])
            else:
                out[places[members]] = self._read_chunk(index)[positions[members] % size]

        storage = self.reservation.storage
        groups = list(grouped(positions // self.chunk_rows))
        # Handing a thread each chunk by itself would add a quarter to the time of a read from the page cache.
        step = min(MOST_CHUNKS_IN_A_TASK, 1 + len(groups) // (4 * storage.threads))
        storage.each(lambda start: list(map(read, groups[start : start + step])), range(0, len(groups), step))

    def peek_rows(self, positions: np.ndarray) -> np.ndarray:
        """Some rows without the rest of their chunks, and so unchecked. What can't be read is zeros."""
        rows = np.zeros((len(positions), *self.shape[1:]), _NUMPY_TYPES[self.data_type])
        storage = self.reservation.storage
        size = self.row_bytes

        def peek(place: int) -> None:
            index, row = divmod(int(positions[place]), self.chunk_rows)
            if file := storage.open(f"{self.reservation.path}/{self.chunk_file(index)}"):
                with suppress(OSError), file:
                    file.seek(row * size)
                    file.readinto(rows[place])  # type: ignore[attr-defined]

        list(storage.map_small(peek, range(len(positions))))
        return rows

    def pieces(self, positions: np.ndarray, places: np.ndarray) -> Iterator[Piece]:
        """The same rows as `read_rows`, to be fetched later."""
        for index, members in grouped(positions // self.chunk_rows):
            yield Piece(self._read_chunk, index, positions[members] % self.chunk_rows, places[members])

    def _empty(self, rows: int) -> np.ndarray:
        return np.empty((rows, *self.shape[1:]), _NUMPY_TYPES[self.data_type])

    def _read_chunk(self, index: int, out: np.ndarray | None = None) -> np.ndarray:
        path = f"{self.reservation.path}/{self.chunk_file(index)}"
        if self.data_type == "string":
            data = self.reservation.storage.read(path)
            if data and digest(data) == self.chunks[index]:
                with well_formed(path):
                    return _string_codec().decode(data, self._empty(self.chunk_rows))
        else:
            out = self._empty(self.chunk_rows) if out is None else out
            buffer = out.data.cast("B")
            if self.reservation.storage.read_into(path, buffer) and digest(buffer) == self.chunks[index]:
                return out
        self.reservation.check_present()
        raise DamagedFileError(path, HOW_TO_REPAIR)

    def _write_chunk(self, numbered: tuple[int, np.ndarray]) -> str:
        index, rows = numbered
        chunk = np.ascontiguousarray(rows, _NUMPY_TYPES[self.data_type])
        if len(chunk) < self.chunk_rows:
            padding = self._empty(self.chunk_rows - len(chunk))
            padding[:] = _FILL_VALUES[self.data_type]
            chunk = np.concatenate([chunk, padding])
        data: Data = bytes(_string_codec().encode(chunk)) if self.data_type == "string" else chunk.data.cast("B")
        self.reservation.storage.write(f"{self.reservation.path}/{self.chunk_file(index)}", data)
        return digest(data)


def _string_codec() -> Any:
    from numcodecs import VLenUTF8

    return VLenUTF8()
