"""LinearSVC's objective for large tasks, minimized by L-BFGS in whitened coordinates."""

import numpy as np
from scipy import linalg, optimize

from featurestore.probes.arrays import blocks
from featurestore.probes.classifier import Part


class SquaredHinge:
    """Half the squared weights, intercept included, plus C times the squared hinge loss; one class against all."""

    def __init__(self, train: Part, c: float) -> None:
        self.vectors, self.c = train.vectors, c
        classes = np.unique(train.labels)
        self.signs = np.where(train.labels[:, None] == (classes[1:] if len(classes) == 2 else classes), 1.0, -1.0)
        self.mean = self.vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.factor = self._curvature_factor()

    def minimize(self, max_iter: int) -> tuple[np.ndarray, np.ndarray, bool]:
        start = np.zeros(len(self.factor) * self.signs.shape[1])
        options = {"maxiter": max_iter, "maxcor": 30, "ftol": 1e-7, "gtol": 0}
        found = optimize.minimize(self._loss, start, jac=True, method="L-BFGS-B", options=options)
        weights = self._weights(found.x)
        return weights[:-1].T, weights[-1], bool(found.success)

    def _curvature_factor(self) -> np.ndarray:
        """Cholesky factor of the Hessian at zero. It undoes the offset and the uneven scales of pooled states."""
        rows, width = self.vectors.shape
        scatter = np.zeros((width, width), np.float32)
        for block in blocks(rows, width):
            centred = self.vectors[block] - self.mean
            scatter += centred.T @ centred
        offset = np.append(self.mean, 1.0) * np.sqrt(rows)
        hessian = np.outer(offset, offset)
        hessian[:-1, :-1] += scatter
        # The ridge outweighs the scatter's float32 rounding.
        hessian[np.diag_indices(width + 1)] += 1 / (2 * self.c) + 1e-4 * np.append(scatter.diagonal(), 0)
        return linalg.cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)

    def _weights(self, point: np.ndarray) -> np.ndarray:
        columns = point.reshape(len(self.factor), -1)
        return linalg.solve_triangular(self.factor, columns, lower=True, trans="T", check_finite=False)

    def _loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = self._weights(point)
        slopes, shift = weights[:-1].astype(np.float32), self.mean @ weights[:-1] + weights[-1]
        loss, gradient, pull = 0.0, np.zeros_like(weights), np.zeros_like(shift)
        # A block stays in the cache between its two products.
        for block in blocks(*self.vectors.shape, 2**19):
            centred, signs = self.vectors[block] - self.mean, self.signs[block]
            errors = -signs * np.maximum(0, 1 - signs * (centred @ slopes + shift))
            loss += np.vdot(errors, errors)
            gradient[:-1] += (errors.T.astype(np.float32) @ centred).T
            pull += errors.sum(axis=0)
        gradient += np.outer(np.append(self.mean, 1.0), pull) + weights / (2 * self.c)
        whitened = linalg.solve_triangular(self.factor, gradient, lower=True, check_finite=False)
        return float(loss / 2 + np.vdot(weights, weights) / (4 * self.c)), whitened.ravel()
