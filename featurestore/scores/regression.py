"""Scores of predicted numbers. A correlation is 0 for constant predictions, and undefined for a constant truth."""

import numpy as np

from featurestore.scores.answers import Answers
from featurestore.scores.score import QuickScore, Score, Sums, SumScore

LARGE_SHARE = 1 / 25  # of the rows: a group above it moves the ranks too far for a first-order estimate
_NO_VARIANCE = 1e-11  # what rounding leaves of a variance of 1, when sums are subtracted


def _standardized(values: np.ndarray) -> np.ndarray:
    if values.min() == values.max():
        return np.zeros(len(values))
    centred = values - values.mean(dtype=float)
    return centred / np.sqrt(centred @ centred / len(values))


def _misses(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """How much each row takes from a correlation, scaled to vary as much as a right-or-wrong outcome can."""
    return _standardized(np.square(_standardized(truth) - _standardized(predicted))) / 2


def _squared_errors(answers: Answers) -> np.ndarray:
    return np.square(np.subtract(answers.predicted, answers.truth, dtype=float))


def _variance(rows: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Of standardized values. It is NaN where they are constant."""
    variance = squares / rows - np.square(total / rows)
    return np.where(variance > _NO_VARIANCE, variance, np.nan)


def _rmse_rows(answers: Answers) -> np.ndarray:
    return np.array([np.ones(len(answers)), _squared_errors(answers)]).T


def _rmse(totals: np.ndarray) -> np.ndarray:
    rows, errors = totals.T
    return np.sqrt(errors.clip(min=0) / rows)


def _r2_rows(answers: Answers) -> np.ndarray:
    truth = _standardized(answers.truth)
    errors = _squared_errors(answers) / (answers.truth.var(dtype=float) or 1)
    return np.array([np.ones(len(answers)), truth, np.square(truth), errors]).T


def _r2(totals: np.ndarray) -> np.ndarray:
    rows, truth, squares, errors = totals.T
    return 1 - errors.clip(min=0) / rows / _variance(rows, truth, squares)


def _pearson_rows(answers: Answers) -> np.ndarray:
    x = _standardized(answers.truth)
    y = _standardized(answers.predicted)
    return np.array([np.ones(len(answers)), x, x * x, y, y * y, x * y]).T


def _pearson(totals: np.ndarray) -> np.ndarray:
    rows, x, xx, y, yy, xy = totals.T
    covariance = (xy - x * y / rows) / rows
    predicted_variance = np.nan_to_num(_variance(rows, y, yy), nan=np.inf)
    return np.clip(covariance / np.sqrt(_variance(rows, x, xx) * predicted_variance), -1, 1)


rmse = Sums(_rmse_rows, _rmse)
r2 = Sums(_r2_rows, _r2)
pearson = Sums(_pearson_rows, _pearson)


class Pearson(SumScore):
    """Two models' numbers may differ in scale, so the test swaps their pseudo-values and not their rows."""

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return _misses(answers.truth, answers.predicted)

    def _test(self, answers: Answers, reference: Answers, group: np.ndarray) -> float:
        return Score._test(self, answers, reference, group)


class _Ranks:
    """The ranks of some values, as shares of their number and less their mean. Equal values share their mean rank."""

    def __init__(self, values: np.ndarray) -> None:
        self.levels = np.unique(values, return_inverse=True)[1]
        self.centred = -self._above_less_below(np.ones(len(values)))
        self.squares = self.centred @ self.centred

    def influence_on(self, other: "_Ranks") -> np.ndarray:
        """What each row adds to the sum of two rankings' products by shifting the other rows in this ranking."""
        return self._above_less_below(other.centred)

    def _above_less_below(self, weights: np.ndarray) -> np.ndarray:
        by_level = np.bincount(self.levels, weights)
        up_to = np.cumsum(by_level)
        return (up_to[-1] - 2 * up_to + by_level)[self.levels] / (2 * len(weights))


def spearman(answers: Answers) -> float:
    """Pearson's correlation of the ranks."""
    x = _Ranks(answers.truth)
    y = _Ranks(answers.predicted)
    if not x.squares or np.isnan(answers.predicted).any():
        return np.nan
    if not y.squares:
        return 0.0
    return float(np.clip(x.centred @ y.centred / np.sqrt(x.squares * y.squares), -1, 1))


class Spearman(QuickScore):
    """It is resampled from each row's influence, which allows for the shift in the other rows' ranks."""

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return _misses(_Ranks(answers.truth).centred, _Ranks(answers.predicted).centred)

    def _without(self, answers: Answers, group: np.ndarray) -> np.ndarray:
        x = _Ranks(answers.truth)
        y = _Ranks(answers.predicted)
        shares = np.bincount(group) / len(answers)
        if not y.squares:
            return np.zeros(len(shares))
        scale = np.sqrt(x.squares * y.squares)
        value = x.centred @ y.centred / scale
        influence = (x.centred * y.centred + x.influence_on(y) + y.influence_on(x)) / scale
        for ranks in (x, y):
            influence -= value * (np.square(ranks.centred) / 2 + ranks.influence_on(ranks)) / ranks.squares
        without = value - np.bincount(group, influence) / (1 - shares)
        for large in np.flatnonzero(shares > LARGE_SHARE):
            without[large] = self(answers.where(group != large))
        return without
