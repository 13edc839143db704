"""The distances between rows. Every search is Euclidean: for cosines, the rows are first made unit vectors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from featurestore.errors import InputError
from featurestore.util.arrays.matrices import blocks, build

METRICS = ("euclidean", "cosine")
ROUNDING = 1e-5  # bounds a float32 product's error, as a share of the squared lengths


@dataclass(frozen=True)
class Neighbours:
    """Per query, nearest first; equally near rows stand in their order. Columns past k hold what ties with the k-th."""

    positions: np.ndarray
    squares: np.ndarray  # squared Euclidean distances; infinite in a spare column, whose position means nothing

    def nearest(self, count: int) -> "Neighbours":
        """The nearest of each query's rows, in order."""
        order = np.lexsort((self.positions, self.squares))[:, :count]
        return Neighbours(np.take_along_axis(self.positions, order, 1), np.take_along_axis(self.squares, order, 1))

    def put(self, queries: np.ndarray | slice, found: "Neighbours") -> None:
        """Write the neighbours of some of the queries."""
        columns = self.positions.shape[1]
        self.positions[queries] = found.positions[:, :columns]
        self.squares[queries] = found.squares[:, :columns]

    @classmethod
    def blank(cls, queries: int, columns: int) -> "Neighbours":
        return cls(np.zeros((queries, columns), np.int64), np.full((queries, columns), np.inf))


def checked_metric(metric: str) -> str:
    if metric not in METRICS:
        raise InputError(f"Unknown metric {metric!r}. Use euclidean or cosine.")
    return metric


def in_space(vectors: np.ndarray, metric: str) -> np.ndarray:
    """Transform vectors so that their Euclidean order is the metric's."""
    if checked_metric(metric) == "euclidean":
        return vectors
    return build(len(vectors), vectors.shape[1] + 1, lambda block: _unit(vectors[block]))


def distances(squares: np.ndarray, metric: str) -> np.ndarray:
    return np.sqrt(squares) if metric == "euclidean" else squares / 2


def squared_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)


def exact_squares(
    take: Callable[[np.ndarray], np.ndarray],
    queries: np.ndarray,
    found: np.ndarray,
    wanted: np.ndarray,
    block_bytes: int = 2**18,
) -> np.ndarray:
    """The squared distance from each query to the `wanted` rows among those `found`, by direct differences."""
    squares = np.full(found.shape, np.inf)
    query, rank = np.nonzero(wanted)
    order = np.argsort(found[query, rank])  # so that a file is read once, from start to end
    for block in blocks(len(query), queries.shape[1], block_bytes):
        pairs = (query[order[block]], rank[order[block]])
        gaps = take(found[pairs]) - queries[pairs[0]]
        squares[pairs] = np.einsum("ij,ij->i", gaps, gaps, dtype=np.float64)
    return squares


def _unit(vectors: np.ndarray) -> np.ndarray:
    """A zero vector gets an axis of its own, at right angles to all others."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
    return np.hstack([vectors / np.where(lengths == 0, 1, lengths), lengths == 0])
