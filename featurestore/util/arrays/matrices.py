"""Matrices that may be larger than memory: they spill to a mapped file, and are worked on in blocks."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from featurestore.util.cache import cache_folder
from featurestore.util.host import available_memory

BLOCK_BYTES = 2**27


def memory_budget() -> int:
    """The largest matrix to hold in memory. Fitting needs room for a few copies."""
    return available_memory() // 4


def allocate(rows: int, width: int) -> np.ndarray:
    """An empty float32 matrix: in memory if it fits the budget, or else in a temporary file."""
    size = rows * width * 4
    if size <= BLOCK_BYTES or size <= memory_budget():  # asking the system takes longer than one row does
        return np.empty((rows, width), np.float32)
    with tempfile.TemporaryFile(dir=cache_folder("spill")) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # a full disk is then an error, not a SIGBUS
        return np.memmap(file, np.float32, "w+", shape=(rows, width))


def blocks(rows: int, width: int, size: int | None = None) -> Iterator[slice]:
    """Slices of rows that each hold about `size` bytes of float32."""
    step = max(1, (size or BLOCK_BYTES) // (4 * max(width, 1)))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def fill(matrix: np.ndarray, pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Write pieces into a matrix, one below the other."""
    start = 0
    for piece in pieces:
        matrix[start : start + len(piece)] = piece
        start += len(piece)
    return matrix


def build(rows: int, width: int, make: Callable[[slice], np.ndarray]) -> np.ndarray:
    """A matrix made block by block."""
    return fill(allocate(rows, width), map(make, blocks(rows, width)))


def scattered(vectors: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`vectors[positions]`, for rows that lie far apart."""
    prefetch(vectors, positions)
    return vectors[positions]


def prefetch(vectors: np.ndarray, positions: np.ndarray) -> None:
    """Ask a mapped file for just these rows, or reading each would fetch megabytes around it."""
    file = vectors.base
    if isinstance(file, mmap.mmap):
        for start in (np.unique(positions) * vectors.strides[0]).tolist():
            before = start % mmap.PAGESIZE
            file.madvise(mmap.MADV_WILLNEED, start - before, before + vectors.strides[0])


def row_checksums(vectors: np.ndarray) -> np.ndarray:
    """A 64-bit digest of each row."""
    return np.fromiter(map(xxh3_64_intdigest, np.ascontiguousarray(vectors)), np.uint64, len(vectors))


def subset(vectors: np.ndarray, positions: np.ndarray) -> np.ndarray:
    if vectors.dtype == object:  # tokens, which stay where they are
        return vectors[positions]
    return build(len(positions), vectors.shape[1], lambda block: vectors[positions[block]])


def by_blocks(vectors: np.ndarray, work: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return np.concatenate([work(vectors[block]) for block in blocks(*vectors.shape)])


@dataclass(frozen=True)
class Scaler:
    """Standardizes each column by the mean and deviation that it was fitted on."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, vectors: np.ndarray) -> "Scaler":
        mean = vectors.mean(axis=0, dtype=np.float64)
        squares = sum(np.square(vectors[block] - mean).sum(axis=0) for block in blocks(len(vectors), len(mean), 2**22))
        deviation = np.sqrt(squares / len(vectors))
        # A column that varies by rounding alone is constant, and must not be blown up.
        constant = deviation <= np.abs(mean) * np.finfo(np.float32).eps
        return cls(mean.astype(np.float32), np.where(constant, 1, deviation).astype(np.float32))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return build(len(vectors), len(self.mean), lambda block: (vectors[block] - self.mean) / self.scale)
