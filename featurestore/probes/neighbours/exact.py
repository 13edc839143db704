"""Exact nearest rows. Matrix products draw up a shortlist, and direct differences put it in order."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import faiss
import numpy as np

from featurestore.errors import InputError
from featurestore.probes.faiss_gpu import GPU_MAX_K, is_tried, search_on_gpu
from featurestore.probes.neighbours import pruning
from featurestore.probes.neighbours.metrics import ROUNDING, Neighbours, exact_squares, squared_lengths
from featurestore.util.arrays.matrices import blocks, scattered

log = logging.getLogger(__name__)

SPARE = 32  # shortlisted beyond k, for rows that rounding may have put out of order
WORTH_A_CARD = 1e11  # multiplications: about as long on a CPU as starting a card takes

Search = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def nearest(rows: np.ndarray, queries: np.ndarray, k: int, gpu: int | None = None) -> Neighbours:
    """The k nearest rows to each query, or all rows if there are fewer. Both matrices are streamed in blocks."""
    k = min(k, len(rows))
    listed = min(k + SPARE, len(rows))
    search = _searcher(gpu, listed, len(queries) * rows.size)
    prunes = search is _search_on_cpu and pruning.may_pay(rows, len(queries), k)
    # Pooled states share a large offset, which would swamp their differences in float32.
    centre = rows[:: max(1, len(rows) // 1024)].mean(axis=0, dtype=np.float64).astype(np.float32)
    found = Neighbours.blank(len(queries), listed)
    for block in blocks(len(queries), max(rows.shape[1], 4096)):
        centred = queries[block] - centre
        pruned = pruning.shortlist(rows, centre, queries[block], k, listed) if prunes else None
        prunes = pruned is not None
        rough = pruned or _shortlist(rows, centre, centred, listed, search)
        # A contender is about as far from the query as the k-th row, which bounds its length.
        last = rough.squares[:, k - 1]
        contends = rough.squares <= (last + ROUNDING * (3 * squared_lengths(centred) + 2 * np.abs(last)))[:, None]
        squares = exact_squares(partial(scattered, rows), queries[block], rough.positions, contends)
        found.put(block, Neighbours(rough.positions, squares).nearest(listed))
    return found


def nearest_in_blocks(row_blocks: Iterable[np.ndarray], queries: np.ndarray, k: int) -> Neighbours:
    """`nearest` for rows that come a block at a time. It gives no spare columns."""
    best = Neighbours.blank(len(queries), 0)
    start = 0
    for rows in row_blocks:
        found = nearest(rows, queries, k)
        positions = np.hstack([best.positions, found.positions[:, :k] + start])
        best = Neighbours(positions, np.hstack([best.squares, found.squares[:, :k]])).nearest(k)
        start += len(rows)
    return best


def _searcher(gpu: int | None, k: int, multiplications: int) -> Search:
    if gpu is None or (multiplications < WORTH_A_CARD and not is_tried(gpu)):
        return _search_on_cpu
    if k > GPU_MAX_K:
        log.info("FAISS lists at most %d neighbours on a GPU, so the CPU finds these.", GPU_MAX_K)
        return _search_on_cpu
    return lambda queries, rows, k: search_on_gpu(gpu, queries, rows, k) or _search_on_cpu(queries, rows, k)


def _search_on_cpu(queries: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    # NumPy does the products: the OpenBLAS in FAISS's wheel is old, and takes slow kernels on newer processors.
    halves = squared_lengths(rows) / 2
    squares = np.empty((len(queries), k), np.float32)
    found = np.empty((len(queries), k), np.int64)
    for block in blocks(len(queries), len(rows)):
        closeness = queries[block] @ rows.T
        closeness -= halves
        squares[block], found[block] = faiss.kmax(closeness, k)
    return squared_lengths(queries)[:, None] - 2 * squares, found


def _shortlist(rows: np.ndarray, centre: np.ndarray, queries: np.ndarray, k: int, search: Search) -> Neighbours:
    heap = faiss.ResultHeap(len(queries), k)
    for block in blocks(len(rows), max(rows.shape[1], 1024)):
        squares, found = search(queries, rows[block] - centre, min(k, block.stop - block.start))
        heap.add_result(squares, found + block.start)
    heap.finalize()
    if (heap.I < 0).any():
        raise InputError("These vectors are too large for float32 distances. Scale them down, and import them again.")
    return Neighbours(heap.I, heap.D)
