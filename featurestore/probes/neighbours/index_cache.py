"""Indexes in the user's cache folder. Each is named by its vectors' digest, so a new version gets a new one."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import faiss
import numpy as np
from filelock import FileLock
from xxhash import xxh3_128, xxh3_128_hexdigest

from featurestore.errors import warn
from featurestore.probes.neighbours.building import RECALL, build_index
from featurestore.probes.neighbours.index import Effort, Index, Rotation, Rows
from featurestore.util.arrays.matrices import blocks, scattered
from featurestore.util.cache import cache_folder
from featurestore.util.files import atomic_write

log = logging.getLogger(__name__)

LEAST_ROWS = 100_000  # fewer are searched exactly in a tenth of a second
FORMAT = 1  # raised when an index is built or searched differently, since its recall would no longer hold
MOST_BYTES = 4 << 30  # on disk; past it, the indexes that were used longest ago go
MOST_LOADED = 8
SEAL_BYTES = 16


@dataclass(frozen=True)
class Matrix:
    """Vectors in memory, as rows that can be indexed."""

    vectors: np.ndarray

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    @cached_property
    def vectors_digest(self) -> str:
        digest = xxh3_128(str(self.vectors.shape).encode())
        for block in self.blocks():
            digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest()

    def blocks(self) -> Iterator[np.ndarray]:
        return (self.vectors[block] for block in blocks(*self.vectors.shape))

    def take(self, positions: np.ndarray) -> np.ndarray:
        return scattered(self.vectors, positions)

    def take_known(self, positions: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        return self.take(positions)


def index_of(rows: Rows, metric: str) -> Index | None:
    """The rows' index, which is built if the cache lacks it. None if they are few, or no index has the recall."""
    if len(rows) < LEAST_ROWS:
        return None
    name = xxh3_128_hexdigest(f"{FORMAT} {faiss.__version__} {metric} {rows.vectors_digest}".encode())
    holder = _holder(name)
    if not holder:
        holder.append(_load_or_build(name, rows, metric))
    return holder[0]


@lru_cache(MOST_LOADED)
def _holder(name: str) -> list[Index | None]:
    """Where an index stays once it is loaded. It is empty until then."""
    return []


def _load_or_build(name: str, rows: Rows, metric: str) -> Index | None:
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that can't be written may yet hold it
            path = cache_folder("indexes") / f"{name}.index"
            with suppress(OSError):
                stack.enter_context(FileLock(path.with_suffix(".lock")))  # so that only one process builds it
            if (arrays := _read(path)) is not None:
                return _restored(arrays, metric)
        log.info("Indexing %s rows, once for this version.", f"{len(rows):,}")
        index = build_index(rows, metric)
        if index is None:
            log.info("No index of these vectors reaches a recall of %s, so they are searched exactly.", RECALL)
        try:
            _write(cache_folder("indexes") / f"{name}.index", _arrays(index))
        except OSError as error:
            warn(f"The index can't be kept: {error.strerror}. Set FSTORE_CACHE to a folder that has room for it.")
        return index


def _arrays(index: Index | None) -> dict[str, np.ndarray]:
    """An index as arrays. That there is none is kept too, so that it isn't built again."""
    if index is None:
        return {}
    return {
        "lists": faiss.serialize_index(index.lists),
        "centre": index.rotation.centre,
        "matrix": index.rotation.matrix,
        "checksums": index.checksums,
        "figures": np.array([*astuple(index.effort), index.recall]),
    }


def _restored(arrays: dict[str, np.ndarray], metric: str) -> Index | None:
    if not arrays:
        return None
    probes, margin, reach, recall = arrays["figures"].tolist()
    lists = faiss.deserialize_index(arrays["lists"])
    rotation = Rotation(arrays["centre"], arrays["matrix"])
    return Index(lists, rotation, arrays["checksums"], metric, Effort(int(probes), margin, reach), recall)


def _seal(path: Path, data: memoryview) -> bytes:
    digest = xxh3_128(path.name.encode())
    digest.update(data)
    return digest.digest()


def _read(path: Path) -> dict[str, np.ndarray] | None:
    """A file's arrays, or None if it is not as it was written. FAISS may crash on damaged bytes, so it sees none."""
    with path.open("rb") as file:
        seal = file.read(SEAL_BYTES)
        data = file.read()
    if seal != _seal(path, memoryview(data)):
        log.info("The cached index is damaged.")
        return None
    with suppress(OSError):
        os.utime(path)
    with np.load(io.BytesIO(data)) as arrays:
        return dict(arrays)


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    data = io.BytesIO()
    np.savez(data, **arrays)  # type: ignore[arg-type]
    _make_room(path.parent, data.tell())
    with atomic_write(path) as file:
        file.write(_seal(path, data.getbuffer()))
        file.write(data.getbuffer())


def _make_room(folder: Path, size: int) -> None:
    """Keep the newest files that fit beside one of this size. What a killed process left is among them."""
    statuses = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            statuses[path] = path.stat()
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
        size += statuses[path].st_size
        if size > MOST_BYTES and path.suffix != ".lock":
            path.unlink(missing_ok=True)
