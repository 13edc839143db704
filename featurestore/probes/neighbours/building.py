"""Building an index, and finding the effort at which it has the recall that is promised."""

import logging
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import faiss
import numpy as np

from featurestore.probes.neighbours.exact import nearest_in_blocks
from featurestore.probes.neighbours.index import RECALL_AT, Effort, Index, Rotation, Rows
from featurestore.probes.neighbours.metrics import Neighbours, in_space, squared_lengths
from featurestore.util.arrays.matrices import blocks, row_checksums
from featurestore.util.progress import progress_bar

log = logging.getLogger(__name__)

RECALL = 0.99
MEASURED_QUERIES = 1000
MOST_EXACT = 0.02  # the share of queries that may be too much for the codes
MARGINS = (3.0, 4.0, 6.0)  # of each try
PROBED_SHARE = 0.996  # of the true neighbours, in the lists that the first try scans
TRAINING_ROWS = 32  # for each list
CODEBOOK_ROWS = 2048
WIDEST_ROTATION = 512
LARGEST_VALUE = 1e15  # whose square float32 can sum


def build_index(rows: Rows, metric: str) -> Index | None:
    """An index of the rows, in two passes over them. None if no effort gives it the recall."""
    generator = np.random.default_rng(0)
    list_count = math.isqrt(len(rows))
    drawn = generator.choice(len(rows), min(len(rows), MEASURED_QUERIES + TRAINING_ROWS * list_count), replace=False)
    sample = in_space(rows.take(drawn), metric)
    if np.abs(sample).max() > LARGEST_VALUE:
        return None
    own = drawn[:MEASURED_QUERIES]
    queries = sample[:MEASURED_QUERIES]
    with progress_bar("Indexing", len(rows)) as bar:
        builder = _Builder(sample[MEASURED_QUERIES:], list_count, generator)
        truth = _without(own, nearest_in_blocks(builder.adding(rows, metric, bar), queries, RECALL_AT + 1))
    reach = float(np.quantile(truth.squares[:, -1], 0.99))
    probes = builder.probes_for(queries, truth)
    index = Index(builder.finished(), builder.rotation, builder.checksums, metric, Effort(probes, MARGINS[0], reach))
    for attempt, margin in enumerate(MARGINS):
        index = replace(index, effort=Effort(probes * 2**attempt, margin, reach))
        recalls = _recalls(index, rows, queries, own, truth)
        if recalls is None:
            break
        log.debug("Recall %.4f with %s.", recalls.mean(), index.effort)
        # The effort is chosen on these queries, so it has to pass with their standard error to spare.
        if recalls.mean() - 2 * recalls.std() / math.sqrt(len(recalls)) >= RECALL:
            return replace(index, recall=math.floor(1000 * recalls.mean()) / 1000)
    return None


def _recalls(index: Index, rows: Rows, queries: np.ndarray, own: np.ndarray, truth: Neighbours) -> np.ndarray | None:
    """Each query's share of its true neighbours, or of rows as near. None if the codes are too coarse for many."""
    allowance = MOST_EXACT * len(queries)
    recalls = np.ones(len(queries))
    # Where the index is of no use, the first few show it.
    for some in np.split(np.arange(len(queries)), [2 * math.ceil(allowance)]):
        found, coarse = index.approximate(rows, queries[some], RECALL_AT, own=own[some])
        allowance -= len(coarse)
        if allowance < 0:
            return None
        recalls[some] = (found.squares <= truth.squares[some, -1:]).mean(axis=1)
        recalls[some[coarse]] = 1  # a search finds those exactly
    return recalls


def _without(own: np.ndarray, found: Neighbours) -> Neighbours:
    """Each query's neighbours but its own row."""
    squares = np.where(found.positions == own[:, None], np.inf, found.squares)
    return Neighbours(found.positions, squares).nearest(RECALL_AT)


class _Builder:
    """Clusters a sample into lists, and then puts the code of each row in the list that it is nearest to."""

    def __init__(self, sample: np.ndarray, list_count: int, generator: np.random.Generator) -> None:
        self.rotation = _random_rotation(sample, generator)
        rotated = self.rotation(sample)
        width = rotated.shape[1]
        self._centres = _cluster_centres(rotated, list_count)
        self._quantizer = faiss.IndexFlatL2(width)
        self._quantizer.add(self._centres)
        self._codes = faiss.IndexIVFPQ(self._quantizer, width, list_count, width // 2, 4)
        self._codes.by_residual = False  # or a query needs a table for each list, which takes longer than the scan
        self._codes.pq.cp.niter = 10
        self._codes.pq.train(rotated[:CODEBOOK_ROWS])
        self._codes.is_trained = True
        self._lists: list[np.ndarray] = []
        self._checksums: list[np.ndarray] = []

    @property
    def checksums(self) -> np.ndarray:
        return np.concatenate(self._checksums)

    def adding(self, rows: Rows, metric: str, bar: Any) -> Iterator[np.ndarray]:
        """Add the rows, and pass each block on in the metric's space."""
        for block in rows.blocks():
            self._checksums.append(row_checksums(block))
            vectors = in_space(block, metric)
            for part in blocks(len(vectors), max(self._centres.shape), 2**23):
                rotated = self.rotation(vectors[part])
                lists = self._closeness(rotated).argmax(axis=1)
                self._codes.add_core(len(rotated), faiss.swig_ptr(rotated), None, faiss.swig_ptr(lists))
                self._lists.append(lists)
            yield vectors
            bar.update(len(block))

    def probes_for(self, queries: np.ndarray, truth: Neighbours) -> int:
        """How many of a query's nearest lists hold nearly all of its true neighbours."""
        ranks = np.argsort(np.argsort(-self._closeness(self.rotation(queries)), axis=1), axis=1)
        holding = np.concatenate(self._lists)[truth.positions]
        return 1 + math.ceil(np.quantile(np.take_along_axis(ranks, holding, 1), PROBED_SHARE))

    def finished(self) -> Any:
        """The codes in the layout that FAISS scans fastest, as an index that refers to nothing of this one."""
        return faiss.deserialize_index(faiss.serialize_index(faiss.IndexIVFPQFastScan(self._codes)))

    def _closeness(self, rotated: np.ndarray) -> np.ndarray:
        closeness = rotated @ self._centres.T  # in NumPy, whose BLAS is newer than FAISS's
        closeness -= squared_lengths(self._centres) / 2
        return closeness


def _random_rotation(sample: np.ndarray, generator: np.random.Generator) -> Rotation:
    width = sample.shape[1]
    slices = math.ceil(width / WIDEST_ROTATION)
    size = 4 * math.ceil(width / slices / 4)  # two columns to a code, and two codes to a byte
    matrix = np.linalg.qr(generator.standard_normal((size, size)))[0]
    return Rotation(sample.mean(axis=0, dtype=np.float64).astype(np.float32), matrix.astype(np.float32))


def _cluster_centres(sample: np.ndarray, count: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal rows may leave lists empty
        return KMeans(count, init="random", n_init=1, max_iter=8, random_state=0).fit(sample).cluster_centers_
