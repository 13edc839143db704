"""95% intervals for macro-F1 and for its paired differences, from a jackknife that leaves out whole groups.

Macro-F1 is biased when classes have few rows, so the interval is stretched to cover two estimates of the bias.
The jackknife sees only the luck that the test happened to have, so room is added for one more group going the other
way, as Fay and Feuer (1997) do for weighted counts.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from featurestore.scores.metrics import encode

Interval = tuple[float, float]

# These were set by the simulations of benchmarks/coverage.py.
EXTRA_GROUPS = 0.75  # that go the other way, added to the variance
LEAST_GROUPS = 3  # an outcome that a test never showed may still be due three times in it (the rule of three)
BIAS_SHARE = 0.6  # the jackknife overstates the bias of a stratified test, whose class sizes don't vary
HIDDEN_BIAS = 1.3  # and understates that of classes in one group or none, whose share of the classes adds this
MARGIN = 0.75  # of its reach, that an interval keeps on the side away from the corrected score
PRIOR_GROUPS = 0.25  # the weight of the belief that a group's rows go right or wrong together


@dataclass(frozen=True)
class _Jackknife:
    score: float
    biases: np.ndarray  # if the class sizes vary from test to test, and if they are fixed
    without: np.ndarray  # the score without each group
    fall: np.ndarray  # what the score loses if a group's rows all go wrong
    rise: np.ndarray  # and gains if they all go right


def interval(truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray | None = None) -> Interval:
    """A 95% interval for macro-F1. It always holds the score."""
    labels, (true_codes, codes) = encode(truth, predicted)
    group = group_numbers(groups, len(truth))
    if not group.any():
        return 0.0, 1.0
    found = _jackknife(true_codes, codes, group, len(labels))
    together = _share_together(true_codes != codes, group)
    fall = np.max(found.fall * together)
    rise = np.max(found.rise * together)
    low, high = _bounds(found.score, found.biases, found.without, fall, rise, group)
    return max(low, 0.0), min(high, 1.0)


def difference_interval(
    truth: np.ndarray, predicted: np.ndarray, reference: np.ndarray, groups: np.ndarray | None = None
) -> Interval:
    """A 95% interval for macro-F1 minus the reference's on the same rows. It always holds the difference."""
    labels, (true_codes, codes, reference_codes) = encode(truth, predicted, reference)
    group = group_numbers(groups, len(truth))
    if not group.any():
        return -1.0, 1.0
    ours = _jackknife(true_codes, codes, group, len(labels))
    theirs = _jackknife(true_codes, reference_codes, group, len(labels))
    together = _share_together((codes == true_codes).astype(int) - (reference_codes == true_codes), group)
    fall = np.max(np.maximum(ours.fall, theirs.rise) * together)
    rise = np.max(np.maximum(ours.rise, theirs.fall) * together)
    gap = ours.score - theirs.score
    low, high = _bounds(gap, ours.biases - theirs.biases, ours.without - theirs.without, fall, rise, group)
    return max(low, -1.0), min(high, 1.0)


def group_numbers(groups: np.ndarray | None, rows: int) -> np.ndarray:
    """Each row's group, counted from 0. With no groups, each row is its own."""
    return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]


def effective_groups(group: np.ndarray) -> float:
    """How many groups of equal size would say as much (Kish)."""
    sizes = np.bincount(group).astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _bounds(
    value: float, biases: np.ndarray, without: np.ndarray, fall: float, rise: float, group: np.ndarray
) -> Interval:
    variance = (len(without) - 1) * without.var()
    t = special.stdtrit(max(effective_groups(group) - 1, 1), 0.975)
    below, above = (max(t * np.sqrt(variance + EXTRA_GROUPS * step**2), LEAST_GROUPS * step) for step in (fall, rise))
    low = value - max(below + biases.max(), MARGIN * below)
    high = value + max(above - biases.min(), MARGIN * above)
    return float(low), float(high)


def _jackknife(truth: np.ndarray, predicted: np.ndarray, group: np.ndarray, classes: int) -> _Jackknife:
    """It works on cells, which are the pairs of a group and a class that occur, so it is linear in the rows."""
    answered = predicted < classes
    keys = np.concatenate([group * classes + truth, (group * classes + predicted)[answered]])
    cells, places = np.unique(keys, return_inverse=True)
    cell_group, cell_class = np.divmod(cells, classes)
    true_places = places[: len(truth)]
    cell_true = np.bincount(true_places, minlength=len(cells))
    cell_hits = np.bincount(true_places[truth == predicted], minlength=len(cells))
    cell_mentions = np.bincount(places)
    hits = np.bincount(cell_class, cell_hits)
    mentions = np.bincount(cell_class, cell_mentions)
    f1 = 2 * hits / np.maximum(mentions, 1)
    seen = np.count_nonzero(mentions)

    def change(more_hits: np.ndarray, more_mentions: np.ndarray) -> np.ndarray:
        """In the F1 of each cell's class."""
        changed = 2 * (hits[cell_class] + more_hits) / np.maximum(mentions[cell_class] + more_mentions, 1)
        return changed - f1[cell_class]

    def by_group(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell_group, values)

    removal = change(-cell_hits, -cell_mentions)
    vanishes = cell_mentions == mentions[cell_class]
    # The jackknife's own estimate of the bias takes the class sizes to vary.
    hidden = 1 - np.count_nonzero(np.bincount(cell_class[cell_true > 0]) > 1) / seen
    bias = (BIAS_SHARE + HIDDEN_BIAS * hidden) * group.max() * by_group(removal * ~vanishes).mean() / seen
    # With fixed class sizes, only F1's curvature in the hits and in the false alarms biases it.
    recall = (hits / np.maximum(np.bincount(cell_class, cell_true), 1))[cell_class]
    extra_hits = cell_hits - recall * cell_true
    alarms = cell_mentions - cell_true - cell_hits
    linear = (f1[cell_class] * (extra_hits + alarms) - 2 * extra_hits) / mentions[cell_class]
    curvature = change(-extra_hits, -extra_hits - alarms) - linear
    # A hit that goes wrong is also a false alarm for another class, which costs this much on average.
    false_alarm = f1.sum() / mentions.sum()
    return _Jackknife(
        score=f1.sum() / seen,
        biases=np.array([bias, curvature.sum() / seen]),
        without=(f1.sum() + by_group(removal)) / np.maximum(seen - by_group(vanishes), 1),
        fall=by_group(cell_hits * false_alarm - change(-cell_hits, -cell_hits)) / seen,
        rise=by_group(change(cell_true - cell_hits, 2 * cell_true - cell_mentions)) / seen,
    )


def _share_together(outcomes: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The share of each group that goes right or wrong as one: a row if rows are independent, and at most all.

    It follows the correlation of outcomes within groups, which is taken as 1 until the outcomes show otherwise.
    """
    sizes = np.bincount(group).astype(float)
    residuals = outcomes - outcomes.mean()
    several = sizes > 1
    if not several.any():
        return sizes
    squares = np.bincount(group, np.square(residuals))[several]
    products = (np.square(np.bincount(group, residuals))[several] - squares) / (sizes[several] - 1)
    prior = PRIOR_GROUPS * sizes[several].mean()
    correlation = np.clip((products.sum() + prior) / (squares.sum() + prior), 0, 1)
    return (1 + (sizes - 1) * correlation) / sizes
