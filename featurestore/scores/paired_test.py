"""The paired permutation test, which swaps two classifiers' answers by whole groups."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from featurestore.scores.intervals import group_sums, in_blocks

SIGNIFICANT = 0.05
SWAPS = 10_000
MAX_KINDS = 1000
_CELLS_AT_ONCE = 2**22


def swap_test(changes: Any, group: np.ndarray, difference: Callable[[np.ndarray], np.ndarray]) -> float:
    """The two-sided p-value of a difference that follows from sums over rows.

    `changes` has a line for each row, dense or sparse, with what swapping that row adds to the sums. `difference` gets
    a line for each swap, with the total of its changes. The observed difference counts as a swap too.
    """
    random = np.random.default_rng(0)
    kinds, sizes = _kinds(changes, group, random)
    observed = abs(difference(np.zeros((1, kinds.shape[1])))[0])
    step = max(1, _CELLS_AT_ONCE // max(kinds.shape))
    smaller = 0
    swapped: np.ndarray
    for done in range(0, SWAPS, step):
        shape = (min(step, SWAPS - done), len(sizes))
        if sizes.max() == 1:  # a coin is tossed many times faster than a binomial is drawn
            swapped = random.integers(2, size=shape, dtype=np.int8)
        else:
            swapped = random.binomial(sizes, 0.5, size=shape)
        smaller += int(np.count_nonzero(np.abs(difference(swapped @ kinds)) < observed * (1 - 1e-9) - 1e-14))
    return (SWAPS - smaller + 1) / (SWAPS + 1)


def sign_test(gaps: np.ndarray) -> float:
    """The p-value of a difference that is the sum of one gap for each group. A swap turns a gap's sign."""
    gaps = gaps / (np.abs(gaps).sum() or 1)
    return swap_test(gaps[:, None], np.arange(len(gaps)), lambda moved: gaps.sum() - 2 * moved[:, 0])


def _kinds(changes: Any, group: np.ndarray, random: np.random.Generator) -> tuple[Any, np.ndarray]:
    """The distinct changes that groups make, and how many make each. Only how many of a kind are swapped is drawn."""
    sums = group_sums(changes, group)
    # A random projection tells one line from another.
    _, examples, sizes = np.unique(sums @ random.random(sums.shape[1]), return_index=True, return_counts=True)
    if len(examples) <= MAX_KINDS:
        return sums[examples], sizes
    return group_sums(changes, in_blocks(group, MAX_KINDS)), np.ones(MAX_KINDS, np.int64)


def is_clear(p_value: float, interval: Sequence[float]) -> bool:
    """Whether the test and the interval both say that there is a difference."""
    return p_value < SIGNIFICANT and not interval[0] <= 0 <= interval[1]


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false finding among the tests stays at the level chosen."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
