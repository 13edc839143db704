"""Ridge regression for every penalty, from one eigendecomposition."""

import numpy as np
from scipy import linalg

from featurestore.errors import InputError
from featurestore.util.arrays.matrices import blocks

MAX_SIDE = 24_576  # columns, or rows if those are fewer: it holds 16 bytes for each pair


class RidgePath:
    """The minimum of |targets - vectors @ weight.T - bias|² + alpha |weight|², as scikit-learn's Ridge has it.

    It decomposes the Gram matrix of the columns, or of the rows if those are fewer. Vectors are read in blocks.
    """

    def __init__(self, vectors: np.ndarray, targets: np.ndarray) -> None:
        rows, width = vectors.shape
        if min(rows, width) > MAX_SIDE:
            raise InputError(
                f"ridge takes at most {MAX_SIDE:,} rows or columns, whichever are fewer, and this setup has "
                f"{rows:,} by {width:,}. Join fewer features, or use svm or probe."
            )
        self.vectors = vectors
        self.dual = rows < width
        self.mean = vectors.mean(axis=0, dtype=np.float64)
        self.target_mean = targets.mean(axis=0, dtype=np.float64)
        gram, right = self._of_rows(targets) if self.dual else self._of_columns(targets)
        self.values, self.basis = linalg.eigh(gram.T, overwrite_a=True, check_finite=False)
        self.rotated = self.basis.T @ right
        # These directions hold rounding alone, which a small penalty would blow up.
        self.rotated[self.values <= self.values[-1] * len(gram) * np.finfo(float).eps] = 0

    def solve(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """The weight, with a line for each column of the targets, and the bias."""
        weight = (self.basis @ (self.rotated / (self.values.clip(min=0) + alpha)[:, None])).T
        if self.dual:
            pieces = blocks(len(self.vectors), 2 * len(self.mean))
            weight = np.asarray(sum(weight[:, rows] @ (self.vectors[rows] - self.mean) for rows in pieces))
        return weight, self.target_mean - weight @ self.mean

    def _of_columns(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width = len(self.mean)
        gram = np.zeros((width, width))
        right = np.zeros((width, targets.shape[1]))
        for rows in blocks(len(targets), 2 * (width + targets.shape[1])):
            centred = self.vectors[rows] - self.mean
            gram += centred.T @ centred
            right += centred.T @ (targets[rows] - self.target_mean)
        return gram, right

    def _of_rows(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gram = np.zeros((len(targets), len(targets)))
        for columns in blocks(len(self.mean), 2 * len(targets)):
            centred = self.vectors[:, columns] - self.mean[columns]
            gram += centred @ centred.T
        return gram, targets - self.target_mean
