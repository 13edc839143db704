"""Exact nearest rows. FAISS draws up a shortlist in float32, and direct differences put it in order."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import faiss
import numpy as np

from featurestore.errors import InputError
from featurestore.probes.faiss_gpu import GPU_MAX_K, is_tried, search_on_gpu
from featurestore.util.matrices import blocks, build, scattered

log = logging.getLogger(__name__)

METRICS = ("euclidean", "cosine")
SPARE = 32  # shortlisted beyond k, for rows that rounding may have put out of order
ROUNDING = 1e-5  # bounds a float32 product's error, as a share of the squared lengths
WORTH_A_CARD = 1e11  # multiplications: about as long on a CPU as starting a card takes

Search = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Neighbours:
    """Per query, nearest first; equally near rows stand in their order. Columns past k hold what ties with the k-th."""

    positions: np.ndarray
    squares: np.ndarray  # squared Euclidean distances; infinite for a spare row that is surely not among the k nearest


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


def nearest(rows: np.ndarray, queries: np.ndarray, k: int, gpu: int | None = None) -> Neighbours:
    """The k nearest rows to each query, or all rows if there are fewer. Both matrices are streamed in blocks."""
    k = min(k, len(rows))
    listed = min(k + SPARE, len(rows))
    search = _searcher(gpu, listed, len(queries) * rows.size)
    # Pooled states share a large offset, which would swamp their differences in float32.
    centre = rows[:: max(1, len(rows) // 1024)].mean(axis=0, dtype=np.float64).astype(np.float32)
    positions = np.empty((len(queries), listed), np.int64)
    squares = np.empty((len(queries), listed))
    for block in blocks(len(queries), max(rows.shape[1], 4096)):
        centred = queries[block] - centre
        rough, found = _shortlist(rows, centre, centred, listed, search)
        # A contender is about as far from the query as the k-th row, which bounds its length.
        lengths = np.einsum("ij,ij->i", centred, centred)
        contends = rough <= (rough[:, k - 1] + ROUNDING * (3 * lengths + 2 * np.abs(rough[:, k - 1])))[:, None]
        exact = _exact_squares(rows, queries[block], found, contends)
        order = np.lexsort((found, exact))
        positions[block] = np.take_along_axis(found, order, 1)
        squares[block] = np.take_along_axis(exact, order, 1)
    return Neighbours(positions, squares)


def _searcher(gpu: int | None, k: int, multiplications: int) -> Search:
    if gpu is None or (multiplications < WORTH_A_CARD and not is_tried(gpu)):
        return _search_on_cpu
    if k > GPU_MAX_K:
        log.info("FAISS lists at most %d neighbours on a GPU, so the CPU finds these.", GPU_MAX_K)
        return _search_on_cpu
    return lambda queries, rows, k: search_on_gpu(gpu, queries, rows, k) or _search_on_cpu(queries, rows, k)


def _search_on_cpu(queries: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    # NumPy does the products: the OpenBLAS in FAISS's wheel is old, and takes slow kernels on newer processors.
    halves = np.einsum("ij,ij->i", rows, rows) / 2
    squares = np.empty((len(queries), k), np.float32)
    found = np.empty((len(queries), k), np.int64)
    for block in blocks(len(queries), len(rows)):
        closeness = queries[block] @ rows.T
        closeness -= halves
        squares[block], found[block] = faiss.kmax(closeness, k)
    return np.einsum("ij,ij->i", queries, queries)[:, None] - 2 * squares, found


def _shortlist(
    rows: np.ndarray, centre: np.ndarray, queries: np.ndarray, k: int, search: Search
) -> tuple[np.ndarray, np.ndarray]:
    heap = faiss.ResultHeap(len(queries), k)
    for block in blocks(len(rows), max(rows.shape[1], 1024)):
        squares, found = search(queries, rows[block] - centre, min(k, block.stop - block.start))
        heap.add_result(squares, found + block.start)
    heap.finalize()
    if (heap.I < 0).any():
        raise InputError("These vectors are too large for float32 distances. Scale them down, and import them again.")
    return heap.D, heap.I


def _exact_squares(rows: np.ndarray, queries: np.ndarray, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    squares = np.full(found.shape, np.inf)
    query, rank = np.nonzero(wanted)
    for block in blocks(len(query), rows.shape[1], 2**18):
        gaps = scattered(rows, found[query[block], rank[block]]) - queries[query[block]]
        squares[query[block], rank[block]] = np.einsum("ij,ij->i", gaps, gaps, dtype=np.float64)
    return squares


def _unit(vectors: np.ndarray) -> np.ndarray:
    """A zero vector gets an axis of its own, at right angles to all others."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
    return np.hstack([vectors / np.where(lengths == 0, 1, lengths), lengths == 0])
