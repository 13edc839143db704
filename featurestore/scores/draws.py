"""The mean score of several fits on the same test rows, such as few-shot draws, with its interval and paired test.

Both the test rows and the draws are luck. The rows' part is the mean reach of the draws' own intervals, which is at
least the reach of their mean. The draws' part is Student's. The two are added in quadrature. One draw gives just what
its `Score` does.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from featurestore.scores.answers import Answers
from featurestore.scores.catalog import measure_all
from featurestore.scores.intervals import Interval
from featurestore.scores.score import Comparison, Score
from featurestore.scores.targets import Target

Draws = Sequence[Answers]
_NORMAL = NormalDist()


def scores_by_draw(draws: Draws, target: Target) -> dict[str, list[float]]:
    """Each score that every draw has, with its value in each."""
    found = [measure_all(answers, target) for answers in draws]
    return {name: [each[name] for each in found] for name in found[0] if all(name in each for each in found)}


def mean_scores(draws: Draws, target: Target) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in scores_by_draw(draws, target).items()}


def mean_interval(score: Score, draws: Draws, groups: np.ndarray | None = None) -> Interval:
    """A 95% interval for the score of a new draw on new rows, on average."""
    intervals = [score.interval(answers, groups) for answers in draws]
    if len(draws) == 1:
        return intervals[0]
    return _combined([score(answers) for answers in draws], intervals, score.limits)


def compare_means(score: Score, draws: Draws, reference: Draws, groups: np.ndarray | None = None) -> Comparison:
    """The mean score minus the reference's. Draws are paired in order, and a single fit with every draw."""
    if len(draws) == len(reference) == 1:
        return score.compare(draws[0], reference[0], groups)
    count = max(len(draws), len(reference)) if min(len(draws), len(reference)) == 1 else min(len(draws), len(reference))
    pairs = [(draws[number % len(draws)], reference[number % len(reference)]) for number in range(count)]
    gaps = [score(ours) - score(theirs) for ours, theirs in pairs]
    span = score.limits[1] - score.limits[0]
    intervals = [score.difference_interval(ours, theirs, groups) for ours, theirs in pairs]
    low, high = _combined(gaps, intervals, (-span, span))
    gap = float(np.mean(gaps))
    # The p-value at which an interval of this shape would just reach zero.
    reach = gap - low if gap > 0 else high - gap
    deviations = _NORMAL.inv_cdf(0.975) * abs(gap) / reach if reach > 0 else 0.0
    return Comparison(gap, (low, high), 2 * _NORMAL.cdf(-deviations))


def _combined(values: Sequence[float], intervals: Sequence[Interval], limits: Interval) -> Interval:
    from scipy import special

    mean = float(np.mean(values))
    if not math.isfinite(mean):
        return limits
    lows, highs = np.mean(intervals, axis=0)
    luck = special.stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    low = mean - math.hypot(mean - lows, luck)
    high = mean + math.hypot(highs - mean, luck)
    return max(low, limits[0]), min(high, limits[1])
