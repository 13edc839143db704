"""A shortlist that surely holds the k nearest rows, at a fraction of the cost of float32 products.

8-bit products give each row's closeness to within a known bound. A row is dropped when, at its best, it is less close
than k others are at their worst. Only the few that remain get a distance in float32.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import faiss
import numpy as np

from featurestore.probes.neighbours.metrics import ROUNDING, Neighbours
from featurestore.probes.neighbours.products import Coded, Coder, closeness, error_bound
from featurestore.util.arrays.matrices import blocks, prefetch

WORTH_PRUNING = 4e9  # multiplications: about as long in float32 as loading ONNX Runtime takes
LEAST_QUERIES = 512  # with fewer, coding the rows costs more than it saves
GROUPS = 128  # a row's group is its position modulo this. The best of each of k groups are k different rows.
TILE_ROWS = 8 * GROUPS
TILE_QUERIES = 512
TRIAL_ROWS = 4 * GROUPS
TRIAL_QUERIES = 32
MOST_CANDIDATES = 256  # for each query, and again whenever the rows double; with more, float32 products are faster
WORTH_TIGHTENING = 2**16  # numbers in the rows that remain for one query

Tile = tuple[np.ndarray, Coded]  # some rows' positions, and their codes


def may_pay(rows: np.ndarray, queries: int, k: int) -> bool:
    is_large = queries >= LEAST_QUERIES and len(rows) >= 2 * TILE_ROWS and queries * rows.size >= WORTH_PRUNING
    fits_int32 = rows.shape[1] <= 2**17
    return is_large and fits_int32 and k <= GROUPS // 2 and rows.dtype == np.float32 and rows.flags.c_contiguous


def shortlist(rows: np.ndarray, centre: np.ndarray, queries: np.ndarray, k: int, listed: int) -> Neighbours | None:
    """Up to `listed` rows for each query, with float32 distances. None where the bounds drop too few rows."""
    sample = rows[:: len(rows) // TRIAL_ROWS][:TRIAL_ROWS]
    coder = Coder(sample, centre)
    trial = _Sieve(queries[:: math.ceil(len(queries) / TRIAL_QUERIES)], coder, k)
    if not trial.sift([_tile(sample, coder, 0)]):  # so that a failure costs next to nothing
        return None
    starts = range(0, len(rows), TILE_ROWS)
    threads = faiss.omp_get_max_threads()
    sieves = [_Sieve(queries[at : at + TILE_QUERIES], coder, k) for at in range(0, len(queries), TILE_QUERIES)]
    with ThreadPoolExecutor(threads, initializer=faiss.omp_set_num_threads, initargs=(1,)) as pool:
        for span in blocks(len(starts), TILE_ROWS * rows.shape[1]):
            tiles = list(pool.map(partial(_tile, rows, coder), starts[span]))
            if not all(pool.map(partial(_Sieve.sift, tiles=tiles), sieves)):
                return None
        found = list(pool.map(partial(_Sieve.finish, rows=rows, listed=listed), sieves))
    return Neighbours(np.vstack([each.positions for each in found]), np.vstack([each.squares for each in found]))


@np.errstate(all="ignore")  # an overflow shows in the bound
def _tile(rows: np.ndarray, coder: Coder, start: int) -> Tile:
    """The rows from `start`. The last tile reaches back over rows that were seen, to fill its groups."""
    stop = min(start + TILE_ROWS, len(rows))
    first = start - (start - stop) % GROUPS
    positions = np.arange(first, stop)
    coded = coder.rows(rows[first:stop])
    coded.feeds["row_floats"][-1, : start - first] = -np.inf
    return positions, coded


class _Sieve:
    """Keeps the rows that may yet be among the k nearest to some queries."""

    def __init__(self, queries: np.ndarray, coder: Coder, k: int) -> None:
        self._queries = np.ascontiguousarray(queries, np.float32)
        self._coder = coder
        self._coded: Coded | None = None
        self._k = k
        self._assured = np.full((len(queries), GROUPS), -np.inf, np.float32)  # by group: some row is at least so close
        self._floor = self._assured[:, 0]  # k rows are at least so close
        self._kept: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # queries, positions, and closeness at best
        self._count = 0

    @np.errstate(all="ignore")
    def sift(self, tiles: list[Tile]) -> bool:
        """Take in more rows. False if too many of them remain."""
        self._coded = self._coded or self._coder.queries(self._queries)
        for positions, rows in tiles:
            bound = error_bound(self._coded, rows)
            if not np.isfinite(bound).all():
                return False
            rough = closeness(self._coded, rows).reshape(len(bound), -1, GROUPS)
            closest = rough.max(axis=1)
            np.maximum(self._assured, closest - bound[:, None], out=self._assured)
            self._floor = np.partition(self._assured, -self._k, axis=1)[:, -self._k]
            least = self._floor - bound
            query, group = np.divmod(np.flatnonzero(closest >= least[:, None]), GROUPS)
            members = rough[query, :, group]
            pair, member = np.divmod(np.flatnonzero(members >= least[query, None]), rough.shape[1])
            self._count += len(pair)
            if self._count > len(bound) * (MOST_CANDIDATES + 4 * self._k) * math.log2(1 + positions[-1] / TILE_ROWS):
                return False
            query = query[pair]
            self._kept.append((query, positions[member * GROUPS + group[pair]], members[pair, member] + bound[query]))
        return True

    def finish(self, rows: np.ndarray, listed: int) -> Neighbours:
        """The nearest of the rows that remain."""
        query, positions, at_best = map(np.concatenate, zip(*self._kept, strict=True))
        remains = np.flatnonzero(at_best >= self._floor[query])
        if len(remains) * rows.shape[1] > WORTH_TIGHTENING * len(self._queries):
            # The likeliest rows' true distances set a floor that has no error of coding in it.
            likeliest = remains[_lowest(query[remains], at_best.max() - at_best[remains], 2 * self._k)[0]]
            kth = self._measured(rows, query[likeliest], positions[likeliest], self._k).squares[:, -1]
            assert self._coded is not None
            squares = self._coded.lengths**2
            floor = (squares - kth) / 2 - ROUNDING * (3 * squares + 2 * kth)
            remains = remains[at_best[remains] >= floor[query[remains]]]
        return self._measured(rows, query[remains], positions[remains], listed)

    def _measured(self, rows: np.ndarray, query: np.ndarray, positions: np.ndarray, listed: int) -> Neighbours:
        """The nearest among pairs of a query and a row, by their distances in float32."""
        prefetch(rows, positions)
        squares = np.empty(len(query), np.float32)
        pointers = map(faiss.swig_ptr, (self._queries, query, rows, positions, squares))
        faiss.pairwise_indexed_L2sqr(rows.shape[1], len(query), *pointers)
        pairs, rank = _lowest(query, squares, listed)
        found = Neighbours.blank(len(self._queries), listed)
        found.positions[query[pairs], rank] = positions[pairs]
        found.squares[query[pairs], rank] = squares[pairs]
        return found


def _lowest(query: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each query's lowest few values are, and their ranks. No value may be negative."""
    # Such floats sort as their bits do, and one key sorts faster than two.
    order = np.argsort(query << 32 | values.astype(np.float32).view(np.int32), kind="stable")
    rank = np.arange(len(order)) - np.searchsorted(query[order], query[order])
    return order[rank < count], rank[rank < count]
