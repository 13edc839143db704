"""A score as a value: it measures answers, and gives its own interval and paired test."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featurestore.errors import InputError
from featurestore.scores.answers import Answers
from featurestore.scores.intervals import (
    Interval,
    Jackknife,
    group_numbers,
    group_sums,
    in_blocks,
    pseudo_values,
    share_together,
)
from featurestore.scores.paired_test import sign_test, swap_test

MAX_BLOCKS = 200  # of groups, where each one that is left out costs a pass over the rows


class Comparison(NamedTuple):
    """A score minus a reference's, on the same rows."""

    difference: float
    interval: Interval
    p_value: float


@dataclass(frozen=True, kw_only=True)
class Score:
    """Any function of answers. Subclasses resample faster, by using the form of their function."""

    name: str  # in `--score` and in JSON
    title: str  # in tables
    measure: Callable[[Answers], float]
    tasks: tuple[str, ...] = ("classes",)
    limits: Interval = (0.0, 1.0)  # either may be infinite
    higher_is_better: bool = True
    needs_probabilities: bool = False
    continuous: bool = False  # rows miss by degrees, as in a correlation, and don't just go right or wrong
    tails: float = 1.0  # if so, how much room its interval leaves for rare large misses, from 0 to 1
    chance: Callable[[np.ndarray], float] | None = None  # from the truth, what guessing scores
    needs: str = "an answer for each row"  # without which it is undefined

    def __call__(self, answers: Answers) -> float:
        """The score, which is NaN where it is undefined."""
        return float(self.measure(answers))

    def require(self, answers: Answers, rows: str = "test") -> float:
        """The score, where it is an error for it to be undefined."""
        if not self.can_measure(answers):
            raise InputError(f"There are no probabilities to measure {self.title} from. Choose another --score.")
        value = self(answers)
        if not math.isfinite(value):
            raise InputError(
                f"The {rows} rows have no {self.title}, which needs {self.needs}. Add rows, or choose another --score."
            )
        return value

    def can_measure(self, answers: Answers) -> bool:
        return answers.probabilities is not None or not self.needs_probabilities

    def in_slice(self, answers: Answers) -> Answers:
        """What it measures of a slice's answers."""
        return answers

    def check(self, value: float, what: str) -> None:
        """Refuse a value that the score can't have."""
        low, high = self.limits
        if not low <= value <= high:
            raise InputError(f"{what} is {value}, but {self.title} runs from {low:g} to {high:g}.")

    def merit(self, value: float | None) -> float:
        """A value as a number that is higher when it is better. No value is the worst."""
        if value is None or math.isnan(value):
            return -math.inf
        return value if self.higher_is_better else -value

    def interval(self, answers: Answers, groups: np.ndarray | None = None) -> Interval:
        """A 95% interval, which always holds the score. With one group, or no score, it is the score's whole range."""
        group = self._units(groups, len(answers))
        if not group.any() or not math.isfinite(self(answers)):
            return self.limits
        return self._bounds(self._jackknife(answers, group), self._outcomes(answers), group, self.limits, self.tails)

    def difference_interval(self, answers: Answers, reference: Answers, groups: np.ndarray | None = None) -> Interval:
        """A 95% interval for the score minus the reference's, which always holds that difference."""
        span = self.limits[1] - self.limits[0]
        group = self._units(groups, len(answers))
        if not group.any() or not math.isfinite(self(answers) - self(reference)):
            return -span, span
        outcomes = self._outcomes(answers) - self._outcomes(reference)
        tails = self.tails / 2  # the two sides' large misses partly cancel
        return self._bounds(self._difference(answers, reference, group), outcomes, group, (-span, span), tails)

    def p_value(self, answers: Answers, reference: Answers, groups: np.ndarray | None = None) -> float:
        """Two-sided, from swapping what the two sets of answers add to their scores, group by group."""
        group = self._units(groups, len(answers))
        if not group.any() or not math.isfinite(self(answers) - self(reference)):
            return 1.0
        return self._test(answers, reference, group)

    def compare(self, answers: Answers, reference: Answers, groups: np.ndarray | None = None) -> Comparison:
        """The difference, its interval, and the paired test."""
        bounds = self.difference_interval(answers, reference, groups)
        return Comparison(self(answers) - self(reference), bounds, self.p_value(answers, reference, groups))

    def _bounds(
        self, jackknife: Jackknife, outcomes: np.ndarray, group: np.ndarray, limits: Interval, tails: float
    ) -> Interval:
        together = share_together(outcomes, group)
        if self.continuous:
            return jackknife.continuous_interval(group, together, limits, tails)
        return jackknife.interval(group, together, limits)

    def _units(self, groups: np.ndarray | None, rows: int) -> np.ndarray:
        """Number the sets of rows that are left out, or swapped, as one."""
        return in_blocks(group_numbers(groups, rows), MAX_BLOCKS)

    def _outcomes(self, answers: Answers) -> np.ndarray:
        """How each row fared. With nothing known of that, the rows of a group are taken to fare alike."""
        return np.zeros(len(answers))

    def _without(self, answers: Answers, group: np.ndarray) -> np.ndarray:
        """The score without each group."""
        return np.array([self(answers.where(group != each)) for each in range(group.max() + 1)])

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        value = self(answers)
        without = np.nan_to_num(self._without(answers, group), nan=value)
        bias = (len(without) - 1) * (without.mean() - value)
        fall, rise = np.nan_to_num(np.abs(np.subtract(self.limits, value)), posinf=0)
        shares = np.bincount(group) / len(answers)
        if self.continuous:
            # A group can't go wholly wrong here. It can be unrelated to the rest, which is half as far.
            shares = shares / 2 if np.isfinite(self.limits).all() else np.zeros_like(shares)
        return Jackknife(value, np.array([bias, 0]), without, fall * shares, rise * shares)

    def _difference(self, answers: Answers, reference: Answers, group: np.ndarray) -> Jackknife:
        return self._jackknife(answers, group) - self._jackknife(reference, group)

    def _parts(self, answers: Answers, group: np.ndarray) -> np.ndarray:
        """What each group adds to the score: its jackknife pseudo-value, weighted by its share of the rows."""
        jackknife = self._jackknife(answers, group)
        return pseudo_values(jackknife.score, jackknife.without, np.bincount(group) / len(answers))

    def _test(self, answers: Answers, reference: Answers, group: np.ndarray) -> float:
        return sign_test(self._parts(answers, group) - self._parts(reference, group))


class QuickScore(Score):
    """A score whose form lets every group be left out in one pass, so that they need not be joined into blocks."""

    def _units(self, groups: np.ndarray | None, rows: int) -> np.ndarray:
        return group_numbers(groups, rows)


@dataclass(frozen=True)
class Mean:
    """The measure of a `MeanScore`: the mean of a number for each row."""

    of_rows: Callable[[Answers], np.ndarray]

    def __call__(self, answers: Answers) -> float:
        return float(np.mean(self.of_rows(answers)))


@dataclass(frozen=True, kw_only=True)
class MeanScore(QuickScore):
    """A mean over rows, such as accuracy or log-loss. It is resampled from each group's sum."""

    measure: Mean

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return self.measure.of_rows(answers).astype(float)

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        values = self._outcomes(answers)
        rows = len(values)
        sizes = np.bincount(group)
        sums = np.bincount(group, values)
        without = (values.sum() - sums) / (rows - sizes)
        if self.continuous:
            return Jackknife(self(answers), np.zeros(1), without, np.zeros(len(sizes)), np.zeros(len(sizes)))
        low, high = np.where(np.isfinite(self.limits), self.limits, [values.min(), values.max()])
        return Jackknife(self(answers), np.zeros(1), without, (sums - low * sizes) / rows, (high * sizes - sums) / rows)

    def _parts(self, answers: Answers, group: np.ndarray) -> np.ndarray:
        return np.bincount(group, self._outcomes(answers))


@dataclass(frozen=True)
class Sums:
    """The measure of a `SumScore`: a function of the totals of a few numbers for each row."""

    of_rows: Callable[[Answers], np.ndarray]  # a line for each row
    of_totals: Callable[[np.ndarray], np.ndarray]  # a score for each line of totals

    def __call__(self, answers: Answers) -> float:
        return float(self.of_totals(self.of_rows(answers).sum(axis=0, keepdims=True))[0])


@dataclass(frozen=True, kw_only=True)
class SumScore(QuickScore):
    """A function of sums over rows, such as RMSE. It is resampled from each group's sums."""

    measure: Sums

    def _without(self, answers: Answers, group: np.ndarray) -> np.ndarray:
        sums = group_sums(self.measure.of_rows(answers), group)
        return self.measure.of_totals(sums.sum(axis=0) - sums)

    def _test(self, answers: Answers, reference: Answers, group: np.ndarray) -> float:
        ours = self.measure.of_rows(answers)
        theirs = self.measure.of_rows(reference)
        return totals_test(ours, theirs, group, self.measure.of_totals)


def totals_test(ours: Any, theirs: Any, group: np.ndarray, score: Callable[[np.ndarray], np.ndarray]) -> float:
    """The paired test of a score of the column totals of a matrix, dense or sparse, with a line for each row."""
    our_totals = ours.sum(axis=0)
    their_totals = theirs.sum(axis=0)
    return swap_test(theirs - ours, group, lambda moved: score(our_totals + moved) - score(their_totals - moved))
