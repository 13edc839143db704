"""C times a summed loss plus half the squared weights, minimized by L-BFGS in whitened coordinates.

Pooled states have a large offset and very uneven scales, which cost the usual solvers thousands of passes.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial

import numpy as np
from scipy import linalg
from threadpoolctl import ThreadpoolController

from featurestore.probes.solvers.lbfgs import minimize
from featurestore.probes.solvers.losses import Loss
from featurestore.util.arrays.matrices import blocks
from featurestore.util.switches import Switch

log = logging.getLogger(__name__)

Solution = tuple[np.ndarray, np.ndarray, bool]  # coefficients, intercepts, and whether the solver converged
Sums = tuple[np.ndarray, ...]

MAX_WHITENED = 24_576  # columns, or rows if those are fewer: it holds 12 bytes for each pair
MAX_EIGEN = 1024  # columns, up to which an eigendecomposition pays: it serves every C and each output's own curvature
BLOCK_BYTES = 2**20  # a block of rows stays in the cache between its two products
LEAST_ROWS = 512  # in a block, unless the outputs are fewer: shorter products are slow
LEAST_BEND = 1e-3
QUIET_SECONDS = 15
SHARED_OUTPUTS = 16  # from so many on, the loss takes long enough beside the products to need threads too
MOST_SHARES = 16


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def one_scipy_thread() -> AbstractContextManager[object]:
    """SciPy and NumPy each bring a BLAS. L-BFGS calls them in turn, and the idle one's threads spin on the cores."""
    scipys = [each["filepath"] for each in _libraries().info() if "scipy.libs" in each["filepath"]]
    return _libraries().select(filepath=scipys).limit(limits=1)


@Switch
def _blas_threads(count: int) -> AbstractContextManager[object]:
    return _libraries().limit(limits=count, user_api="blas")


def _in_shares(work: Callable[[range], Sums], starts: range) -> list[Sums]:
    """Divide blocks of rows among threads, which take the place of the BLAS's own."""
    threads = max((each["num_threads"] for each in _libraries().select(user_api="blas").info()), default=1)
    shares = min(threads, MOST_SHARES)
    if len(starts) < 2 * shares:
        return [work(starts)]
    with _blas_threads(threads // shares), ThreadPoolExecutor(shares) as pool:
        return list(pool.map(work, [starts[share::shares] for share in range(shares)]))


class Whitened:
    """The train rows and their scatter matrix, which serves every C. Each solution starts from those before.

    Weights have a line for each output, which ends with its intercept.
    """

    def __init__(self, vectors: np.ndarray, loss: Loss) -> None:
        self.loss = loss
        self.basis = None
        whitens = min(vectors.shape) <= MAX_WHITENED
        if whitens and vectors.shape[1] > len(vectors):
            # The best weights lie in the span of the rows, and rotating into it changes neither scores nor penalty.
            self.basis, rotated = linalg.qr(vectors.T, mode="economic", check_finite=False)
            vectors = np.ascontiguousarray(rotated.T)
        self.vectors = vectors
        width = vectors.shape[1]
        self.mean = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.shrunk = np.append(np.ones(width), loss.shrinks_intercept)
        self.scatter = np.zeros((width, width) if whitens else width, np.float32)  # or else its diagonal
        for block in blocks(*vectors.shape):
            centred = vectors[block] - self.mean
            self.scatter += centred.T @ centred if whitens else np.square(centred).sum(axis=0)
        self.squares = self.scatter.diagonal() if whitens else self.scatter
        self.has_offset = bool((len(vectors) * np.square(self.mean) > self.squares + 1).any())
        self.weights = np.column_stack([np.zeros((loss.outputs, width)), loss.intercepts()])
        self.curvatures = loss.curvatures.copy()  # they fall as the fit sharpens
        self.solved: deque[tuple[float, np.ndarray]] = deque(maxlen=2)  # the logarithm of C, and its weights
        self.passes = 0
        self.last_note = time.monotonic()

    def solve(self, c: float, max_iter: int) -> Solution:
        inverse = self._inverse_hessian(c)

        def precondition(points: np.ndarray, problems: np.ndarray) -> np.ndarray:
            return inverse(points.reshape(-1, len(self.shrunk)), self._outputs(problems)).reshape(points.shape)

        start = self._guess(c) if self.loss.separable else self._guess(c).reshape(1, -1)
        # Where classes nearly separate, the softmax's loss is tiny, and its last digits take hundreds of passes.
        least_value = 1 if self.loss.separable else len(self.vectors) + start.size
        with one_scipy_thread():
            found, converged = minimize(partial(self._evaluate, c), precondition, start, max_iter, least_value)
        self.weights = found.reshape(self.weights.shape)
        self.solved.append((math.log(c), self.weights))
        slopes = self.weights[:, :-1]
        if self.basis is not None:
            slopes = slopes.astype(np.float32) @ self.basis.T
        return slopes, self.weights[:, -1], converged

    def _guess(self, c: float) -> np.ndarray:
        """Where classes nearly separate, weights grow with the logarithm of C, so the last move is continued."""
        if len(self.solved) < 2:
            return self.weights
        (before, earlier), (last, latest) = self.solved
        if not before < last < math.log(c):
            return latest
        return latest + min(1, (math.log(c) - last) / (last - before)) * (latest - earlier)

    def _outputs(self, problems: np.ndarray) -> np.ndarray:
        return problems if self.loss.separable else np.arange(self.loss.outputs)

    def _inverse_hessian(self, c: float) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """What multiplies some outputs' lines by the inverse Hessian, were the loss's curvature alike in all rows."""
        curvatures = self.curvatures
        if self.scatter.ndim == 1:
            diagonal = np.append(self.squares + len(self.vectors) * np.square(self.mean), len(self.vectors))
            return lambda lines, outputs: lines / (np.outer(curvatures[outputs], diagonal) + self.shrunk / c)
        if len(self.mean) <= MAX_EIGEN:
            shares, basis = self._eigen
            return lambda lines, outputs: (
                (lines @ basis / (np.outer(curvatures[outputs], 1 - shares) + shares / c)) @ basis.T
            )
        curvature = np.median(curvatures)
        factor = linalg.cho_factor(self._gram(1 / (c * curvature)).T, lower=True, overwrite_a=True, check_finite=False)
        return lambda lines, _: linalg.cho_solve(factor, lines.T, check_finite=False).T / curvature

    @cached_property
    def _eigen(self) -> tuple[np.ndarray, np.ndarray]:
        """A basis in which the Gram matrix and the penalty are diagonal and sum to 1, with the penalty's shares."""
        shares, basis = linalg.eigh(np.diag(self.shrunk), self._gram(1), check_finite=False)
        return shares.clip(0, 1), basis

    def _gram(self, penalty: float) -> np.ndarray:
        """That of the rows with a 1 appended, plus the penalty on the weights that are shrunk."""
        offset = np.append(self.mean, 1.0) * np.sqrt(len(self.vectors))
        gram = np.outer(offset, offset)
        gram[:-1, :-1] += self.scatter
        rounding = 1e-4 * np.append(self.squares, 0)  # outweighs the scatter's float32 error
        gram[np.diag_indices(len(gram))] += penalty * self.shrunk + rounding
        return gram

    def _evaluate(self, c: float, points: np.ndarray, problems: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The objective divided by C, and its gradient, in one pass over the rows."""
        outputs = self._outputs(problems)
        self._note_progress(c, len(outputs))
        weights = points.reshape(len(outputs), -1)
        centre = self.mean if self.has_offset else np.zeros_like(self.mean)  # an offset would swamp float32 products
        slopes = weights[:, :-1].astype(np.float32)
        shifts = (weights[:, :-1] @ centre + weights[:, -1]).astype(np.float32)[:, None]
        gradient = weights * self.shrunk / c
        values = (weights * gradient).reshape(points.shape).sum(axis=1) / 2
        step = max(BLOCK_BYTES // (4 * len(centre)), min(LEAST_ROWS, 16 * len(outputs)))
        starts = range(0, len(self.vectors), step)

        def sums_over(starts: range) -> Sums:
            losses = np.zeros(len(values))
            products = np.zeros(slopes.shape)
            pulls = np.zeros(len(outputs))
            bends = np.zeros(len(outputs))
            for start in starts:
                rows = slice(start, start + step)
                centred = self.vectors[rows] - centre if self.has_offset else np.asarray(self.vectors[rows])
                scores = slopes @ centred.T
                scores += shifts
                block_losses, errors = self.loss(scores, outputs, rows)
                losses += block_losses
                products += errors @ centred
                pulls += errors.sum(axis=1)
                bends += self.loss.bends(errors)
            return losses, products, pulls, bends

        shares = _in_shares(sums_over, starts) if len(outputs) >= SHARED_OUTPUTS else [sums_over(starts)]
        losses, products, pulls, bends = (np.sum(each, axis=0) for each in zip(*shares, strict=True))
        values += losses
        gradient[:, :-1] += products
        bends += LEAST_BEND
        self.curvatures[outputs] = (bends if self.loss.separable else bends.mean()) / len(self.vectors)
        gradient += np.outer(pulls, np.append(centre, 1.0))
        return values, gradient.reshape(points.shape)

    def _note_progress(self, c: float, unsolved: int) -> None:
        """A line now and then, which also reaches a pipe or a job's log, as a bar doesn't."""
        self.passes += 1
        if time.monotonic() - self.last_note > QUIET_SECONDS:
            self.last_note = time.monotonic()
            left = f", {unsolved:,} of {self.loss.outputs:,} labels to go" if unsolved < self.loss.outputs else ""
            log.info("Fitting at C = %g: %d passes over %s rows%s.", c, self.passes, f"{len(self.vectors):,}", left)
