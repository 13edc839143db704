"""Approximate nearest rows. FAISS scans short codes in the lists near a query, and the rows give the order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import faiss
import numpy as np

from featurestore.probes.neighbours.exact import nearest_in_blocks
from featurestore.probes.neighbours.metrics import Neighbours, exact_squares, in_space
from featurestore.util.arrays.matrices import blocks

RECALL_AT = 10  # neighbours
FIRST_READ = 3  # times k: the rows whose exact distances show how far off the codes are
DEPTHS = (16, 256)  # times k: the rows that FAISS lists, at first and for a query that needs more
MOST_NEIGHBOURS = 256
LEAST_DEVIATION = 0.02  # of the k-th squared distance; equal rows would otherwise make the codes look exact
FLATTERED_MARGIN = 0.75  # more deviations
READ_BYTES = 2**25


class Rows(Protocol):
    """Vectors that can be indexed, such as a store's `Selection`."""

    def __len__(self) -> int: ...

    @property
    def width(self) -> int: ...

    @property
    def vectors_digest(self) -> str:
        """A digest that changes with any of the vectors, and with their order."""

    def blocks(self) -> Iterator[np.ndarray]: ...

    def take(self, positions: np.ndarray) -> np.ndarray: ...

    def take_known(self, positions: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        """`take`, which may be faster for knowing the `row_checksums` of these rows."""


def may_help(count: int, k: int) -> bool:
    """Whether an index would read fewer than all of so many rows to find the k nearest."""
    return k <= MOST_NEIGHBOURS and count > DEPTHS[0] * max(k, RECALL_AT)


@dataclass(frozen=True)
class Rotation:
    """Centres vectors and mixes their columns, so that all vary alike and deserve as many bits. Distances stay."""

    centre: np.ndarray
    matrix: np.ndarray  # orthogonal; a wide vector is rotated in slices of its size

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        size = len(self.matrix)
        padded = np.zeros((len(vectors), math.ceil(len(self.centre) / size) * size), np.float32)
        np.subtract(vectors, self.centre, out=padded[:, : len(self.centre)])
        return (padded.reshape(-1, size) @ self.matrix).reshape(padded.shape)


@dataclass(frozen=True)
class Effort:
    """How hard a search tries."""

    probes: int  # the lists that are scanned for ten neighbours
    margin: float  # a row is read if its code is within so many deviations of the k-th distance
    reach: float  # the squared distance that the tenth neighbour was within, for nearly all the queries measured


@dataclass(frozen=True)
class Index:
    """An inverted file of 4-bit product codes, with the recall that it was measured to have. Threads may share it."""

    lists: Any  # a faiss.IndexIVFPQFastScan
    rotation: Rotation
    checksums: np.ndarray  # of each row
    metric: str
    effort: Effort
    recall: float = 0.0

    def search(self, rows: Rows, queries: np.ndarray, k: int, allowed: np.ndarray | None = None) -> Neighbours:
        """The k nearest rows to queries in the metric's space, among all rows or those that a mask allows.

        Distances are exact. A query for which the codes are too coarse is searched exactly.
        """
        count = len(rows) if allowed is None else int(np.count_nonzero(allowed))
        found = Neighbours.blank(len(queries), min(k, count))
        pending = np.arange(len(queries))
        if may_help(count, k):
            found, pending = self.approximate(rows, queries, k, allowed)
        if len(pending):
            found.put(pending, self._exact(rows, queries[pending], k, allowed))
        return found

    def approximate(
        self, rows: Rows, queries: np.ndarray, k: int, allowed: np.ndarray | None = None, own: np.ndarray | None = None
    ) -> tuple[Neighbours, np.ndarray]:
        """The neighbours that the codes lead to, and the queries for which they are too coarse.

        `own` has the position of a row to leave out for each query.
        """
        sought = max(k, RECALL_AT)
        found = Neighbours.blank(len(queries), sought)
        pending = np.arange(len(queries))
        deepen = partial(self._deepen, rows, queries, np.full(len(queries), -1) if own is None else own, found)
        probes = math.ceil(self.effort.probes * sought / RECALL_AT)
        # The probes were measured on queries like the rows. A filter's rows, or a strange query's, may be in any list.
        if allowed is None and probes < self.lists.nlist:
            coarse = deepen(pending, faiss.SearchParametersIVF(nprobe=probes))
            pending = np.union1d(coarse, np.flatnonzero(found.squares[:, RECALL_AT - 1] > self.effort.reach))
        bitmap = None if allowed is None else np.packbits(allowed, bitorder="little")
        selector = None if bitmap is None else faiss.IDSelectorBitmap(bitmap)
        everywhere = faiss.SearchParametersIVF(nprobe=self.lists.nlist, sel=selector)
        pending = deepen(pending, everywhere)
        return found.nearest(k), np.union1d(pending, np.flatnonzero(np.isinf(found.squares[:, -1])))

    def _deepen(
        self, rows: Rows, queries: np.ndarray, own: np.ndarray, found: Neighbours, pending: np.ndarray, parameters: Any
    ) -> np.ndarray:
        """Fill in the pending queries' neighbours, from ever longer shortlists. Gives those that need more."""
        k = found.positions.shape[1]
        for depth in DEPTHS:
            short = np.zeros(len(pending), bool)
            for block in blocks(len(pending), depth * k, 2**22):
                chosen = queries[pending[block]]
                estimates, listed = self.lists.search(self.rotation(chosen), depth * k, params=parameters)
                listed[listed == own[pending[block], None]] = -1
                squares, short[block] = self._reranked(rows, chosen, estimates, listed, k)
                found.put(pending[block], Neighbours(listed, squares).nearest(k))
            pending = pending[short]
        return pending

    def _reranked(
        self, rows: Rows, queries: np.ndarray, estimates: np.ndarray, listed: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Exact squares for the listed rows that may be among the k nearest, and whether each list was too short."""
        exists = listed >= 0
        first = exists & (np.arange(listed.shape[1]) < FIRST_READ * k)
        squares = self._squares(rows, queries, listed, first)
        last = np.partition(squares, k - 1, axis=1)[:, k - 1]
        count = np.maximum(first.sum(axis=1), 1)
        errors = np.where(first, estimates - squares, 0)
        bias = errors.sum(axis=1) / count
        deviation = np.sqrt(np.square(errors - bias[:, None]).sum(axis=1, where=first) / count)
        # The first rows are those whose codes flatter them, so a bias below zero is a sign of larger errors.
        margin = self.effort.margin + np.where(bias < 0, FLATTERED_MARGIN, 0)
        limit = last + bias + margin * np.maximum(deviation, LEAST_DEVIATION * last)
        contends = exists & (estimates <= limit[:, None]) & (last > 0)[:, None]
        short = contends[:, -1]
        rest = contends & ~first & ~short[:, None]
        return np.minimum(squares, self._squares(rows, queries, listed, rest)), short

    def _squares(self, rows: Rows, queries: np.ndarray, listed: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return exact_squares(lambda positions: self._read(rows, positions), queries, listed, wanted, READ_BYTES)

    def _read(self, rows: Rows, positions: np.ndarray) -> np.ndarray:
        return in_space(rows.take_known(positions, self.checksums[positions]), self.metric)

    def _exact(self, rows: Rows, queries: np.ndarray, k: int, allowed: np.ndarray | None) -> Neighbours:
        positions = np.arange(len(rows)) if allowed is None else np.flatnonzero(allowed)
        spans = blocks(len(positions), rows.width, READ_BYTES)
        found = nearest_in_blocks((self._read(rows, positions[span]) for span in spans), queries, k)
        return Neighbours(positions[found.positions], found.squares)
