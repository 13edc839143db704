"""Reading vectors that were made elsewhere, a block at a time: .npy, .npz, Parquet and arrays."""

import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from xxhash import xxh3_64_intdigest

from featurestore.errors import InputError, reason_of
from featurestore.store.io.blocks import BLOCK_BYTES, block_rows
from featurestore.util.arrays.strings import as_objects

LARGEST_WIDTH = 1 << 20
LARGEST_IDS_BYTES = 1 << 34

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass
class VectorFile:
    """Vectors to import. `read` starts a new pass over them."""

    path: Path
    rows: int
    width: int
    read: Callable[[], Iterator[np.ndarray]]
    ids: np.ndarray | None = None
    splits: np.ndarray | None = None

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The float32 vectors in the file's order, each block with its rows."""
        end = 0
        with readable(self.path):
            for block in self.read():
                with np.errstate(over="ignore"):
                    vectors = block.astype(np.float32, copy=False)
                rows = slice(end, end + len(block))
                end = rows.stop
                yield rows, vectors

    @cached_property
    def hashes(self) -> np.ndarray:
        return np.concatenate([vector_hashes(vectors) for _, vectors in self.blocks()])


def vector_hashes(vectors: np.ndarray) -> np.ndarray:
    """A number for each float32 vector, by which to compare two sets that come in different orders."""
    return np.fromiter((xxh3_64_intdigest(row.data) for row in np.ascontiguousarray(vectors)), np.uint64, len(vectors))


def open_vectors(source: Any) -> VectorFile:
    """Open the vectors at a path, or in an array."""
    file = _from_path(Path(source)) if isinstance(source, str | os.PathLike) else _from_array(source)
    if not file.rows or not 0 < file.width <= LARGEST_WIDTH:
        raise InputError(
            f"{file.path} has {file.rows:,} rows of {file.width:,} numbers. Vectors have 1 to {LARGEST_WIDTH:,}."
        )
    return file


def read_ids(source: Any) -> np.ndarray:
    """Ids from a sequence, a .npy file, or a text file with one on each line."""
    if not isinstance(source, str | os.PathLike):
        ids = source.tolist() if hasattr(source, "tolist") else list(source)
        if not all(isinstance(each, str | int | np.integer) for each in ids):
            raise InputError("Each id must be text or a whole number. Convert them with str().")
        return as_objects(map(str, ids))
    path = Path(source)
    with readable(path):
        if path.suffix.lower() == ".npy":
            return _names(lambda: path.open("rb"), f"The ids in {path}")
        return as_objects(line for line in path.read_text("utf-8-sig").split("\n") if line.strip())


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Can't read {path}: {reason_of(error)}. Save the file again.") from error


def _from_path(path: Path) -> VectorFile:
    readers = {".npy": _from_npy, ".npz": _from_npz, ".parquet": _from_parquet, ".pq": _from_parquet}
    if path.suffix.lower() not in readers:
        raise InputError(f"Can't import {path}. Use a .npz or .parquet file with ids and vectors, or a .npy file.")
    with readable(path):
        return readers[path.suffix.lower()](path)


def _from_array(source: Any) -> VectorFile:
    name = Path("<array>")
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"These vectors are no array. Give a NumPy array of shape (rows, width).\n{error}") from error
    _check_matrix(name, array.shape, array.dtype)
    (rows, width) = array.shape
    size = block_rows(array.shape[1])
    return VectorFile(name, rows, width, lambda: (array[top : top + size] for top in range(0, rows, size)))


def _check_matrix(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) != 2 or dtype.kind not in "fiu":
        raise InputError(f"{path} holds {dtype} of shape {shape}. Vectors are numbers of shape (rows, width).")


def _tokens_error(path: Path) -> InputError:
    return InputError(f"{path} has a vector for each token, and an import takes one for each row. Pool them first.")


def _from_npy(path: Path) -> VectorFile:
    return _matrix(path, lambda: path.open("rb"))


def _from_npz(path: Path) -> VectorFile:
    @contextmanager
    def member(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            yield file

    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    if "vectors" not in names:
        raise InputError(f"{path} holds {', '.join(names[:9])}. Save it with np.savez(file, ids=..., vectors=...).")
    if "offsets" in names and "token_ids" in names:
        raise _tokens_error(path)
    file = _matrix(path, lambda: member("vectors"))
    file.ids = _names(lambda: member("ids"), f"The ids in {path}") if "ids" in names else None
    file.splits = _names(lambda: member("splits"), f"The splits in {path}") if "splits" in names else None
    return file


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def _names(open_file: Opener, what: str) -> np.ndarray:
    with open_file() as file:
        shape, _, dtype = _header(file)
        if dtype.kind not in "USiu" or len(shape) != 1 or shape[0] * dtype.itemsize > LARGEST_IDS_BYTES:
            found = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} of shape {shape}"
            raise InputError(f"{what} are {found}. Save them as one list of text, with np.array(ids, dtype=str).")
        names: list[str] = []
        size = max(1, BLOCK_BYTES // max(1, dtype.itemsize))
        for start in range(0, shape[0], size):
            count = min(size, shape[0] - start)
            block = np.frombuffer(file.read(count * dtype.itemsize), dtype).reshape(count)
            names += map(bytes.decode if dtype.kind == "S" else str, block.tolist())
    return as_objects(names)


def _matrix(path: Path, open_file: Opener) -> VectorFile:
    with open_file() as file:
        shape, by_columns, dtype = _header(file)
    _check_matrix(path, shape, dtype)
    (rows, width) = shape
    size = block_rows(shape[1])

    def read_by_rows() -> Iterator[np.ndarray]:
        with open_file() as file:
            _header(file)
            for start in range(0, rows, size):
                block = (min(size, rows - start), width)
                yield np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(block)

    def read_by_columns() -> Iterator[np.ndarray]:
        with open_file() as file, tempfile.TemporaryFile() as seekable:
            _header(file)
            shutil.copyfileobj(file, seekable)
            seekable.flush()
            for start in range(0, rows, size):
                count = min(size, rows - start)
                offsets = ((column * rows + start) * dtype.itemsize for column in range(width))
                data = b"".join(os.pread(seekable.fileno(), count * dtype.itemsize, offset) for offset in offsets)
                yield np.frombuffer(data, dtype).reshape(width, count).T

    return VectorFile(path, rows, width, read_by_columns if by_columns else read_by_rows)


def _from_parquet(path: Path) -> VectorFile:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def open_file() -> pq.ParquetFile:
        # Without a buffer size, Arrow reads a whole row group's column at once.
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)

    def matrices(size: int) -> Iterator[np.ndarray]:
        with open_file() as file:
            for batch in file.iter_batches(size, columns=["vectors"]):
                try:
                    numbers = pc.list_flatten(batch[0])
                    lengths = pc.list_value_length(batch[0])
                    if batch[0].null_count or len(pc.unique(lengths)) > 1:
                        raise ValueError("its vectors differ in length")
                    yield numbers.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(len(batch), -1)
                except pa.ArrowException as error:
                    raise ValueError("its column 'vectors' must hold lists of numbers") from error

    def read() -> Iterator[np.ndarray]:
        for block in matrices(block_rows(width)):
            if block.shape[1] != width:
                raise ValueError("its vectors differ in length")
            yield block

    def names(column: str) -> np.ndarray | None:
        if column not in columns:
            return None
        values = file.read([column])[0].to_pylist()
        if not all(type(value) in (str, int) for value in values):
            raise ValueError(f"every row of {column!r} must be text or a whole number")
        return as_objects(map(str, values))

    with open_file() as file:
        columns = file.schema_arrow.names
        if "vectors" not in columns:
            raise InputError(f"{path} has the columns {', '.join(columns[:9])}. Name them 'ids' and 'vectors'.")
        inner = getattr(file.schema_arrow.field("vectors").type, "value_type", None)
        if hasattr(inner, "value_type"):
            raise _tokens_error(path)
        width = next((block.shape[1] for block in matrices(1)), 0)
        return VectorFile(path, file.metadata.num_rows, width, read, names("ids"), names("splits"))
