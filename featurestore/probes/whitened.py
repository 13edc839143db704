"""scikit-learn's linear objectives for large tasks, minimized by L-BFGS in whitened coordinates.

Pooled states have a large offset and very uneven scales, which cost the usual solvers thousands of passes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, special
from threadpoolctl import ThreadpoolController

from featurestore.probes.classifier import LabelledVectors
from featurestore.util.matrices import blocks

Solution = tuple[np.ndarray, np.ndarray, bool]  # coefficients, intercepts, and whether the solver converged


@dataclass(frozen=True)
class Objective:
    """C times the summed loss, plus half the squared weights."""

    loss: Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]  # (scores, one-hot truth) -> value, slopes
    curvature: float  # about the loss's second derivative
    shrinks_intercept: bool


def _squared_hinge(scores: np.ndarray, truth: np.ndarray) -> tuple[float, np.ndarray]:
    errors = np.maximum(scores + 1, 0)
    errors[truth] = np.minimum(scores[truth] - 1, 0)
    return float(np.vdot(errors, errors)), 2 * errors


def _cross_entropy(scores: np.ndarray, truth: np.ndarray) -> tuple[float, np.ndarray]:
    if scores.shape[1] == 1:
        return float(np.logaddexp(0, np.where(truth, -scores, scores)).sum()), special.expit(scores) - truth
    logs = special.log_softmax(scores, axis=1)
    return -float(logs[truth].sum()), np.exp(logs) - truth


LINEAR_SVC = Objective(_squared_hinge, curvature=2.0, shrinks_intercept=True)
LOGISTIC_REGRESSION = Objective(_cross_entropy, curvature=0.2, shrinks_intercept=False)


def one_scipy_thread() -> AbstractContextManager[object]:
    """SciPy and NumPy each bring a BLAS. L-BFGS calls them in turn, and the idle one's threads spin on the cores."""
    libraries = ThreadpoolController()
    scipys = [each["filepath"] for each in libraries.info() if "scipy.libs" in each["filepath"]]
    return libraries.select(filepath=scipys).limit(limits=1)


class Whitened:
    """The train rows and their scatter matrix, which serves every C."""

    def __init__(self, train: LabelledVectors, objective: Objective) -> None:
        self.vectors = train.vectors
        self.objective = objective
        self.basis = None
        if train.vectors.shape[1] > len(train.vectors):
            # The best weights lie in the span of the rows, and rotating into it changes neither scores nor penalty.
            self.basis, rotated = linalg.qr(train.vectors.T, mode="economic", check_finite=False)
            self.vectors = np.ascontiguousarray(rotated.T)
        classes = np.unique(train.labels)
        width = self.vectors.shape[1]
        self.truth = train.labels[:, None] == (classes[1:] if len(classes) == 2 else classes)
        self.mean = self.vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.shrunk = np.append(np.ones(width), objective.shrinks_intercept)
        self.scatter = np.zeros((width, width), np.float32)
        for block in blocks(*self.vectors.shape):
            centred = self.vectors[block] - self.mean
            self.scatter += centred.T @ centred

    def solve(self, c: float, max_iter: int) -> Solution:
        factor = self._hessian_factor(c)

        def unwhiten(point: np.ndarray) -> np.ndarray:
            columns = point.reshape(len(factor), -1)
            return linalg.solve_triangular(factor, columns, lower=True, trans="T", check_finite=False)

        def whitened(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._value_and_gradient(unwhiten(point), c)
            return value, linalg.solve_triangular(factor, gradient, lower=True, check_finite=False).ravel()

        start = np.zeros(len(factor) * self.truth.shape[1])
        options = {"maxiter": max_iter, "maxcor": 30, "ftol": 1e-7, "gtol": 1e-7}
        with one_scipy_thread():
            found = optimize.minimize(whitened, start, jac=True, method="L-BFGS-B", options=options)
        weights = unwhiten(found.x)
        slopes = weights[:-1] if self.basis is None else self.basis @ weights[:-1].astype(np.float32)
        return slopes.T, weights[-1], bool(found.success)

    def _hessian_factor(self, c: float) -> np.ndarray:
        offset = np.append(self.mean, 1.0) * np.sqrt(len(self.vectors))
        hessian = np.outer(offset, offset)
        hessian[:-1, :-1] += self.scatter
        rounding = 1e-4 * np.append(self.scatter.diagonal(), 0)  # outweighs the scatter's float32 error
        hessian[np.diag_indices(len(hessian))] += self.shrunk / (c * self.objective.curvature) + rounding
        return linalg.cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)

    def _value_and_gradient(self, weights: np.ndarray, c: float) -> tuple[float, np.ndarray]:
        """Of the objective divided by C. The last row of `weights` holds the intercepts."""
        slopes = weights[:-1].astype(np.float32)
        shift = self.mean @ weights[:-1] + weights[-1]
        gradient = weights * self.shrunk[:, None] / c
        value = float(np.vdot(weights, gradient)) / 2
        pull = np.zeros_like(shift)
        # A block stays in the cache between its two products.
        for block in blocks(len(self.vectors), len(self.mean) + 4 * len(shift), 2**20):
            centred = self.vectors[block] - self.mean
            loss, errors = self.objective.loss(centred @ slopes + shift, self.truth[block])
            value += loss
            gradient[:-1] += (errors.T.astype(np.float32) @ centred).T
            pull += errors.sum(axis=0)
        return value, gradient + np.outer(np.append(self.mean, 1.0), pull)
