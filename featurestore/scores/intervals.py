"""95% intervals for scores and their paired differences, from a jackknife that leaves out whole groups.

The jackknife sees only the luck that the test happened to have. So where rows go right or wrong, room is added for one
more group going the other way, as Fay and Feuer (1997) do for weighted counts, and the interval is stretched to cover
each estimate of the score's bias. Where rows miss by degrees, room is added for the tail beyond the largest miss.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

Interval = tuple[float, float]

# These were set by the simulations of benchmarks/coverage.py.
EXTRA_GROUPS = 0.75  # that go the other way, added to the variance
LEAST_GROUPS = 3  # an outcome that a test never showed may still be due three times in it (the rule of three)
MARGIN = 0.75  # of its reach, that an interval keeps on the side away from the corrected score
PRIOR_GROUPS = 0.25  # the weight of the belief that a group's rows go right or wrong together
TAIL_WEIGHT = 4  # the room for a tail, in its expected excesses over the most influential group
HEAVIEST_TAIL = 0.5  # as an extreme value index: the heaviest that still has a variance


@dataclass(frozen=True)
class Jackknife:
    """How a score depends on each group."""

    score: float
    biases: np.ndarray  # estimates of its bias
    without: np.ndarray  # the score without each group
    fall: np.ndarray  # the most that each group could lower the score by
    rise: np.ndarray  # and raise it by

    def __sub__(self, other: "Jackknife") -> "Jackknife":
        return Jackknife(
            self.score - other.score,
            self.biases - other.biases,
            self.without - other.without,
            fall=np.maximum(self.fall, other.rise),
            rise=np.maximum(self.rise, other.fall),
        )

    @property
    def variance(self) -> float:
        return float((len(self.without) - 1) * self.without.var())

    def interval(self, group: np.ndarray, together: np.ndarray, limits: Interval) -> Interval:
        """The 95% interval. `together` is the share of each group that goes right or wrong as one."""
        variance = self.variance
        t = _students_t(group)

        def reach(steps: np.ndarray) -> float:
            step = np.max(steps * together)
            return max(t * np.sqrt(variance + EXTRA_GROUPS * step**2), LEAST_GROUPS * step)

        below = reach(self.fall)
        above = reach(self.rise)
        low = self.score - max(below + self.biases.max(), MARGIN * below)
        high = self.score + max(above - self.biases.min(), MARGIN * above)
        # Near a limit a lucky test also has a low variance, which the logit scale allows for.
        low = min(low, _moved(self.score, -t * np.sqrt(variance), limits))
        high = max(high, _moved(self.score, t * np.sqrt(variance), limits))
        return max(float(low), limits[0]), min(float(high), limits[1])

    def continuous_interval(self, group: np.ndarray, together: np.ndarray, limits: Interval, tails: float) -> Interval:
        """The 95% interval of a score to which rows add by degrees. It leaves `tails` of the room for rare misses."""
        spread = _students_t(group) * np.sqrt(self.variance)
        influence = self.without.mean() - self.without
        low = _moved(self.score, -spread, limits) - tails * _tail(-influence)
        high = _moved(self.score, spread, limits) + tails * _tail(influence)
        low = min(low, self.score - LEAST_GROUPS * np.max(self.fall * together))
        high = max(high, self.score + LEAST_GROUPS * np.max(self.rise * together))
        return max(float(low), limits[0]), min(float(high), limits[1])


def _students_t(group: np.ndarray) -> float:
    from scipy import special

    return float(special.stdtrit(max(effective_groups(group) - 1, 1), 0.975))


def _tail(influence: np.ndarray) -> float:
    """The room for groups past the most influential one, by Hill's estimate of the tail's index."""
    largest = np.sort(influence)[-int(np.sqrt(len(influence))) - 1 :].clip(min=0)
    if not largest[-1]:
        return 0.0
    shifted = largest + np.abs(influence).mean()  # or values near 0 would make any tail look heavy
    index = min(np.log(shifted[1:] / shifted[0]).mean(), HEAVIEST_TAIL)
    return float(TAIL_WEIGHT * largest[-1] * index / (1 - index))


def _moved(value: float, step: float, limits: Interval) -> float:
    """A value after a step on the scale that has no limits: Fisher's z between two, and the logarithm beside one."""
    below = value - limits[0]
    above = limits[1] - value
    if min(below, above) <= 0 or np.isinf(limits).all():
        return value + step
    growth = np.exp(np.clip(step / below + step / above, -30, 30))
    if np.isinf(above):
        return value + below * (growth - 1)
    if np.isinf(below):
        return value - above * (1 / growth - 1)
    return value + below * above * (growth - 1) / (above + below * growth)


def pseudo_values(score: float, without: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """What each group adds to a score, given its share of the rows. They sum to the score."""
    parts = score - (1 - shares) * without
    return parts + shares * (score - parts.sum())


def group_numbers(groups: np.ndarray | None, rows: int) -> np.ndarray:
    """Each row's group, counted from 0. With no groups, each row is its own."""
    return np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]


def group_sums(values: Any, group: np.ndarray) -> Any:
    """Sum a matrix with a line for each row, dense or sparse, over each group."""
    from scipy import sparse

    rows = len(group)
    return sparse.csr_array((np.ones(rows), (group, np.arange(rows)))) @ values


def effective_groups(group: np.ndarray) -> float:
    """How many groups of equal size would say as much (Kish)."""
    sizes = np.bincount(group).astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def in_blocks(group: np.ndarray, most: int) -> np.ndarray:
    """Group numbers, with whole groups joined at random if they are over `most`. Such blocks are independent too."""
    count = group.max() + 1
    return group if count <= most else np.random.default_rng(0).permutation(count)[group] % most


def share_together(outcomes: np.ndarray, group: np.ndarray) -> np.ndarray:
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
