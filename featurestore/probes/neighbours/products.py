"""The closeness of queries to rows, q·x - |x|²/2, from products of 8-bit codes, with a bound on its error.

NumPy has no fast integer product, so ONNX Runtime does it. products.onnx is products.onnxtxt as
`onnx.parser.parse_model` compiles it: importing onnx would take longer than most searches.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.probes.neighbours.metrics import ROUNDING, squared_lengths

GRAPH = Path(__file__).with_name("products.onnx")
QUERY_LEVELS = 127
QUERY_ZERO = 128
ROW_LEVELS = 63  # a processor without VNNI adds two products in 16 bits, which larger codes would overflow
OUTLYING = 3  # times the median column's deviation
MOST_FLOATS = 1 / 8  # of the columns
TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Coded:
    """Some queries or rows, as the graph takes them."""

    feeds: dict[str, np.ndarray]
    lengths: np.ndarray
    errors: np.ndarray  # the length of what rounding has changed in each


class Coder:
    """Centres vectors and rounds them to codes. The columns that would swamp the others stay floats."""

    @np.errstate(all="ignore")  # an overflow shows in the bound
    def __init__(self, sample: np.ndarray, centre: np.ndarray) -> None:
        self._centre = centre
        deviations = np.abs(sample - centre).mean(axis=0)
        widest = np.argsort(-deviations)[: int(MOST_FLOATS * len(centre))]
        self._floats = widest[deviations[widest] > OUTLYING * np.median(deviations)]

    def queries(self, vectors: np.ndarray) -> Coded:
        rest, floats, squares = self._split(vectors)
        step = np.array(max(np.abs(rest).max() / QUERY_LEVELS, TINY), np.float32)
        codes, errors = _rounded(rest, step[None])
        feeds = {
            "query_codes": (codes + QUERY_ZERO).astype(np.uint8),
            "query_step": step,
            "query_zero": np.array(QUERY_ZERO, np.uint8),
            "query_floats": np.hstack([floats, np.ones((len(vectors), 1), np.float32)]),
        }
        return Coded(feeds, np.sqrt(squares), errors)

    def rows(self, vectors: np.ndarray) -> Coded:
        rest, floats, squares = self._split(vectors)
        steps = np.maximum(np.abs(rest).max(axis=1) / ROW_LEVELS, TINY)
        codes, errors = _rounded(rest, steps)
        feeds = {
            "row_codes": _transposed(codes.astype(np.int8)),
            "row_steps": steps,
            "row_floats": np.vstack([floats.T, -squares / 2]),
        }
        return Coded(feeds, np.sqrt(squares), errors)

    def _split(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The centred vectors without their float columns, those columns, and the squared lengths."""
        centred = np.asarray(vectors - self._centre, np.float32)
        squares = squared_lengths(centred)
        floats = centred[:, self._floats]
        centred[:, self._floats] = 0
        return centred, floats, squares


def closeness(queries: Coded, rows: Coded) -> np.ndarray:
    return _session().run(None, queries.feeds | rows.feeds)[0]


def error_bound(queries: Coded, rows: Coded) -> np.ndarray:
    """For each query, how far its closeness to any of the rows may be from the true one, by Cauchy-Schwarz."""
    length = rows.lengths.max()
    error = rows.errors.max()
    coding = queries.errors * (length + error) + queries.lengths * error
    return coding + ROUNDING * (queries.lengths + length) ** 2 + TINY / ROUNDING


def _rounded(vectors: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest multiples of the steps, and how far each vector is from its own. It overwrites the vectors."""
    vectors /= steps[:, None]
    codes = np.rint(vectors)
    vectors -= codes
    return codes, np.sqrt(squared_lengths(vectors)) * steps


def _transposed(codes: np.ndarray) -> np.ndarray:
    """A copy, made a few rows at a time: down a whole column, the reads would evict each other from the cache."""
    transposed = np.empty(codes.shape[::-1], codes.dtype)
    for start in range(0, len(codes), 64):
        transposed[:, start : start + 64] = codes[start : start + 64].T
    return transposed


@cache
def _session() -> Any:
    from featurestore.util.runtimes.ort import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # the caller's threads each run their own queries
    options.enable_mem_pattern = False
    return ort.InferenceSession(GRAPH, options, providers=["CPUExecutionProvider"])
