"""scikit-learn's linear losses, for scores that are laid out as (output, row) in float32."""

from abc import ABC, abstractmethod

import numpy as np

EPSILON = 0.1  # errors within this many standard deviations cost a support vector regression nothing
EXPONENTS = (-40, 80)  # beyond them, float32 turns denormal, which is slow, or overflows


def balanced_weights(truth: np.ndarray) -> np.ndarray:
    """For each class number, the weight that gives every class the same total, and rows a mean of 1."""
    counts = np.bincount(truth)
    return len(truth) / (len(counts) * counts)


class Loss(ABC):
    """A loss on the train rows. Outputs that don't depend on each other are separate problems."""

    outputs: int
    separable = True
    shrinks_intercept = False
    curvatures: np.ndarray  # about the mean second derivative at the start, for each output

    @abstractmethod
    def __call__(self, scores: np.ndarray, outputs: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Each problem's loss summed over the rows, and its slope at each score. It may overwrite `scores`."""

    def bends(self, slopes: np.ndarray) -> np.ndarray:
        """About each output's second derivative, summed over the rows. Where errors are small, it equals the slope."""
        return np.abs(slopes).sum(axis=1) / 2

    def intercepts(self) -> np.ndarray:
        """Where the search starts."""
        return np.zeros(self.outputs)


class _YesOrNo(Loss):
    """Each output tells its rows from the rest. `weights` has those of its other rows and of its own, by output."""

    def __init__(self, truth: np.ndarray, weights: np.ndarray | None) -> None:
        self.outputs = truth.shape[1]
        self.signs = np.where(np.ascontiguousarray(truth.T), np.int8(-1), np.int8(1))  # of a score that is wrong
        self.weights = None if weights is None else weights.astype(np.float32)
        own = truth.sum(axis=0)
        self.masses = (np.stack([len(truth) - own, own]) * (1 if weights is None else weights) + 0.5) / len(truth)
        self.variances = self.masses.prod(axis=0) / self.masses.sum(axis=0)

    def __call__(self, scores: np.ndarray, outputs: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        signs = self.signs[outputs, rows].astype(np.float32)
        scores *= signs
        losses, slopes = self._of_errors(scores)
        if self.weights is not None:
            weights = np.where(signs > 0, *self.weights[:, outputs, None])
            losses *= weights
            slopes *= weights
        slopes *= signs
        return losses.sum(axis=1), slopes

    @abstractmethod
    def _of_errors(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Losses and slopes, from how far each score lies on the wrong side."""


class BinaryCrossEntropy(_YesOrNo):
    def __init__(self, truth: np.ndarray, weights: np.ndarray | None) -> None:
        super().__init__(truth, weights)
        self.curvatures = self.variances

    def intercepts(self) -> np.ndarray:
        return np.log(self.masses[1] / self.masses[0])

    def _of_errors(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        odds = np.exp(errors.clip(*EXPONENTS, out=errors), out=errors)
        totals = odds + 1
        odds /= totals
        return np.log(totals, out=totals), odds


class SquaredHinge(_YesOrNo):
    shrinks_intercept = True

    def __init__(self, truth: np.ndarray, weights: np.ndarray | None) -> None:
        super().__init__(truth, weights)
        self.curvatures = 8 * self.variances  # only rows inside the margin count, and a rare class has few

    def intercepts(self) -> np.ndarray:
        return (self.masses[1] - self.masses[0]) / self.masses.sum(axis=0)

    def bends(self, slopes: np.ndarray) -> np.ndarray:
        return 2 * (slopes != 0).sum(axis=1)

    def _of_errors(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors += 1
        np.maximum(errors, 0, out=errors)
        return errors * errors, np.multiply(errors, 2, out=errors)


class CrossEntropy(Loss):
    """The multinomial loss of class numbers. `weights` has one for each class."""

    separable = False

    def __init__(self, truth: np.ndarray, weights: np.ndarray | None) -> None:
        self.truth = truth
        self.outputs = int(truth.max()) + 1
        self.weights = (np.ones(self.outputs) if weights is None else weights).astype(np.float32)
        self.curvatures = np.full(self.outputs, (1 - 1 / self.outputs) / self.outputs)

    def __call__(self, scores: np.ndarray, outputs: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        truth = self.truth[rows]
        weights = self.weights[truth]
        right = (truth, np.arange(len(truth)))
        scores -= scores.max(axis=0)
        losses = -scores[right]
        slopes = np.exp(np.maximum(scores, EXPONENTS[0], out=scores), out=scores)
        totals = slopes.sum(axis=0)
        losses += np.log(totals)
        slopes *= weights / totals
        slopes[right] -= weights
        return (losses * weights).sum(keepdims=True), slopes


class SquaredEpsilonInsensitive(Loss):
    """The loss of a support vector regression, for numbers that are standardized."""

    outputs = 1
    shrinks_intercept = True
    curvatures = np.array([2.0])

    def __init__(self, truth: np.ndarray) -> None:
        self.truth = truth.astype(np.float32)

    def __call__(self, scores: np.ndarray, outputs: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        scores -= self.truth[rows]
        scores -= scores.clip(-EPSILON, EPSILON)
        return np.square(scores).sum(axis=1), 2 * scores

    def bends(self, slopes: np.ndarray) -> np.ndarray:
        return 2 * (slopes != 0).sum(axis=1)
