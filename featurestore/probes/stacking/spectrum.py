"""Ridge regression in a block's principal axes, where one decomposition serves every penalty and held-out group."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import linalg

from featurestore.util.arrays.matrices import blocks, build

MOST_AXES = 4096  # a block with more rows and more columns than this is projected onto the span of this many rows
PENALTIES = 10.0 ** np.arange(4, -2.6, -0.5)  # times a row's total variance
PAST_THE_BEST = 1.03  # an error this far above the least ends the search through the penalties


class Spectrum:
    """Centred rows in their principal axes. The rows may be a mapped file, and are read in blocks.

    Attributes:
        mean: The mean row.
        squares: The sum of squares along each axis.
        variance: A row's total variance.
    """

    def __init__(self, numbers: np.ndarray) -> None:
        rows, width = numbers.shape
        self.mean = numbers.mean(axis=0, dtype=np.float64).astype(np.float32)
        self._numbers = numbers
        self._basis = None
        self._wide = width > rows and rows <= MOST_AXES
        if min(rows, width) > MOST_AXES:
            spanning = numbers[np.linspace(0, rows - 1, MOST_AXES).astype(int)] - self.mean
            self._basis = linalg.qr(spanning.T, mode="economic", overwrite_a=True, check_finite=False)[0]
        squares, vectors = linalg.eigh(self._gram(), driver="evd", overwrite_a=True, check_finite=False)
        kept = squares > squares[-1] * np.finfo(np.float32).eps
        self.squares = squares[kept]
        self.variance = float(self.squares.sum()) / rows or 1.0
        self._vectors = vectors[:, kept]

    @cached_property
    def axes(self) -> np.ndarray:
        """A column for each axis."""
        if self._wide:
            return (self._numbers - self.mean).T @ (self._vectors / np.sqrt(self.squares))
        return self._vectors if self._basis is None else self._basis @ self._vectors

    @cached_property
    def rotated(self) -> np.ndarray:
        """Each row's coordinates."""
        if self._wide:
            return self._vectors * np.sqrt(self.squares)
        if not len(self.squares):
            return np.empty((len(self._numbers), 0), np.float32)
        return build(len(self._numbers), len(self.squares), lambda rows: (self._numbers[rows] - self.mean) @ self.axes)

    def ridge(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        """The weights of the centred numbers."""
        centred = targets - targets.mean(axis=0)
        moments = sum((self._numbers[rows] - self.mean).T @ centred[rows] for rows in blocks(*self._numbers.shape))
        return self.axes @ (self.axes.T @ moments / (self.squares[:, None] + np.float32(penalty)))

    def best_held_out(self, targets: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, float]:
        """The held-out scores at the penalty with the least squared error, and that penalty."""
        held_out = self.held_out(targets, groups)
        centred = targets - targets.mean(axis=0)
        least = np.inf
        best = (np.zeros_like(targets), float(PENALTIES[0] * self.variance))
        for penalty in (PENALTIES * self.variance).tolist():
            scores = held_out(penalty)
            error = float(np.square(centred - scores).sum(dtype=np.float64))
            if error < least:
                least = error
                best = (scores, penalty)
            elif error > PAST_THE_BEST * least:
                break
        return best

    def held_out(self, targets: np.ndarray, groups: np.ndarray) -> Callable[[float], np.ndarray]:
        """From a penalty to what ridge predicts for each row when it is fitted without the row's group.

        The mean target of the rows that were fitted is taken off, since it leans away from those left out.
        """
        rotated = self.rotated
        count = len(targets)
        centred = targets - targets.mean(axis=0)
        moments = rotated.T @ centred
        batches = [(rows, rotated[rows]) for rows in _by_size(groups)]

        def scores(penalty: float) -> np.ndarray:
            shrink = 1 / (self.squares + np.float32(penalty))
            residuals = centred - rotated @ (shrink[:, None] * moments)
            for rows, coordinates in batches:
                own = centred[rows]
                others_mean = -own.sum(axis=1, keepdims=True) / (count - rows.shape[1])
                residuals[rows] = own - _without_group(coordinates, shrink, count, residuals[rows]) - others_mean
            return residuals

        return scores

    def _gram(self) -> np.ndarray:
        if self._wide:
            centred = self._numbers - self.mean
            return centred @ centred.T
        size = len(self.mean) if self._basis is None else MOST_AXES
        gram = np.zeros((size, size), np.float32)
        for rows in blocks(*self._numbers.shape):
            centred = self._numbers[rows] - self.mean
            centred = centred if self._basis is None else centred @ self._basis
            gram += centred.T @ centred
        return gram


def _by_size(groups: np.ndarray) -> list[np.ndarray]:
    """For each size of group, a matrix with the rows of one such group in each line."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(numbers, kind="stable")
    own_sizes = sizes[numbers[order]]
    return [order[own_sizes == size].reshape(-1, size) for size in np.unique(sizes)]


def _without_group(coordinates: np.ndarray, shrink: np.ndarray, count: int, residuals: np.ndarray) -> np.ndarray:
    """The residuals of groups of one size, had each been left out: (I - H)⁻¹ e, for its part H of the hat matrix."""
    groups, size, axes = coordinates.shape
    if size == 1:
        leverage = np.einsum("gsa,gsa,a->gs", coordinates, coordinates, shrink) + 1 / count
        return residuals / (1 - leverage[..., None]).clip(min=1e-6)
    intercept = np.full((groups, size, 1), count**-0.5, np.float32)
    factor = np.concatenate([coordinates * np.sqrt(shrink), intercept], axis=2)
    transposed = factor.transpose(0, 2, 1)
    if size <= axes:
        return np.linalg.solve(np.eye(size) - factor @ transposed, residuals)
    # Woodbury's identity, so that a huge group costs no more than its axes do.
    return residuals + factor @ np.linalg.solve(np.eye(axes + 1) - transposed @ factor, transposed @ residuals)
