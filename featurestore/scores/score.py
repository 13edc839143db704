"""A score as a value: it measures answers, and gives its own interval and paired test."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featurestore.errors import InputError
from featurestore.scores import paired_test
from featurestore.scores.answers import Answers
from featurestore.scores.intervals import Interval, Jackknife, group_numbers, in_blocks, share_together

MAX_BLOCKS = 200  # of groups, where each one that is left out costs a pass over the rows
SLOW_SWAPS = 2000  # where each swap does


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
    chance: Callable[[np.ndarray], float] | None = None  # from the labels' shares, what guessing by them scores

    def __call__(self, answers: Answers) -> float:
        return float(self.measure(answers))

    def can_measure(self, answers: Answers) -> bool:
        return answers.probabilities is not None or not self.needs_probabilities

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
        """A 95% interval, which always holds the score."""
        group = self._units(groups, len(answers))
        if not group.any():
            return self.limits
        together = share_together(self._outcomes(answers), group)
        return self._jackknife(answers, group).interval(group, together, self.limits)

    def difference_interval(self, answers: Answers, reference: Answers, groups: np.ndarray | None = None) -> Interval:
        """A 95% interval for the score minus the reference's, which always holds that difference."""
        span = self.limits[1] - self.limits[0]
        group = self._units(groups, len(answers))
        if not group.any():
            return -span, span
        together = share_together(self._outcomes(answers) - self._outcomes(reference), group)
        difference = self._jackknife(answers, group) - self._jackknife(reference, group)
        return difference.interval(group, together, (-span, span))

    def compare(self, answers: Answers, reference: Answers, groups: np.ndarray | None = None) -> Comparison:
        """The paired test: its two-sided p-value comes from swapping the two sets of answers, group by group."""
        difference = self(answers) - self(reference)
        swapped = self._swapped(answers, reference, group_numbers(groups, len(answers)))
        bounds = self.difference_interval(answers, reference, groups)
        return Comparison(difference, bounds, paired_test.p_value(difference, swapped))

    def _units(self, groups: np.ndarray | None, rows: int) -> np.ndarray:
        """Number the sets of rows that the jackknife leaves out."""
        return in_blocks(group_numbers(groups, rows), MAX_BLOCKS)

    def _outcomes(self, answers: Answers) -> np.ndarray:
        """How each row fared. With nothing known of that, the rows of a group are taken to fare alike."""
        return np.zeros(len(answers))

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        value = self(answers)
        sizes = np.bincount(group)
        without = np.array([self(answers.where(group != each)) for each in range(len(sizes))])
        without[np.isnan(without)] = value
        bias = (len(sizes) - 1) * (without.mean() - value)
        fall, rise = np.nan_to_num(np.abs(np.subtract(self.limits, value)), posinf=0)
        shares = sizes / len(answers)
        return Jackknife(value, np.array([bias, 0]), without, fall * shares, rise * shares)

    def _swapped(self, answers: Answers, reference: Answers, group: np.ndarray) -> np.ndarray:
        """The difference after each of many random swaps."""
        random = np.random.default_rng(0)
        differences = np.empty(SLOW_SWAPS)
        for index in range(SLOW_SWAPS):
            chosen = (random.random(group.max() + 1) < 0.5)[group]
            differences[index] = self(answers.swapped(reference, chosen)) - self(reference.swapped(answers, chosen))
        return differences


@dataclass(frozen=True)
class Mean:
    """The measure of a `MeanScore`: the mean of a number for each row."""

    of_rows: Callable[[Answers], np.ndarray]

    def __call__(self, answers: Answers) -> float:
        return float(np.mean(self.of_rows(answers)))


@dataclass(frozen=True, kw_only=True)
class MeanScore(Score):
    """A mean over rows, such as accuracy or log-loss. It is resampled from each group's sum."""

    measure: Mean

    def _units(self, groups: np.ndarray | None, rows: int) -> np.ndarray:
        return group_numbers(groups, rows)

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return self.measure.of_rows(answers).astype(float)

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        values = self._outcomes(answers)
        rows = len(values)
        sizes = np.bincount(group)
        sums = np.bincount(group, values)
        low, high = np.where(np.isfinite(self.limits), self.limits, [values.min(), values.max()])
        without = (values.sum() - sums) / (rows - sizes)
        return Jackknife(self(answers), np.zeros(1), without, (sums - low * sizes) / rows, (high * sizes - sums) / rows)

    def _swapped(self, answers: Answers, reference: Answers, group: np.ndarray) -> np.ndarray:
        gaps = self._outcomes(answers) - self._outcomes(reference)
        outcome = np.unique(gaps, return_inverse=True)[1]
        swaps = paired_test.Swaps(outcome, group)
        return swaps.draw(swaps.of_kinds(gaps[:, None]), lambda moved: (gaps.sum() - 2 * moved[:, 0]) / len(gaps))
