"""The paired permutation test, which swaps two classifiers' answers by whole groups."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

SWAPS = 10_000
MAX_KINDS = 1000
_CELLS_AT_ONCE = 2**22


class Swaps:
    """Random swaps, for a score that follows from sums over rows.

    Groups with equal outcomes are one kind, and only how many of a kind are swapped is drawn. So large tests are cheap.
    """

    def __init__(self, outcome: np.ndarray, group: np.ndarray) -> None:
        self.random = np.random.default_rng(0)
        self.group = group
        # A sum of random words tells one bag of outcomes from another.
        words = self.random.integers(2**64, size=outcome.max() + 1, dtype=np.uint64)
        bags = np.zeros(group.max() + 1, np.uint64)
        np.add.at(bags, group, words[outcome])
        _, self.examples, self.sizes = np.unique(bags, return_index=True, return_counts=True)
        if len(self.examples) > MAX_KINDS:
            # Random blocks of whole groups are independent as the groups are, and resampling them costs far less.
            self.group = self.random.permutation(len(bags))[group] % MAX_KINDS
            self.examples = np.arange(MAX_KINDS)
            self.sizes = np.ones(MAX_KINDS, np.int64)

    def of_kinds(self, values: Any) -> Any:
        """Sum a matrix with a line for each row, dense or sparse, over one group of each kind."""
        rows = len(self.group)
        members = sparse.csr_array((np.ones(rows), (self.group, np.arange(rows))))
        return members[self.examples] @ values

    def draw(self, changes: Any, difference: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The difference after each swap. `difference` gets the sums of the swapped groups' `changes`."""
        step = max(1, _CELLS_AT_ONCE // max(changes.shape))
        found = []
        for done in range(0, SWAPS, step):
            swapped = self.random.binomial(self.sizes, 0.5, size=(min(step, SWAPS - done), len(self.sizes)))
            found.append(difference(swapped @ changes))
        return np.concatenate(found)


def p_value(observed: float, swapped: np.ndarray) -> float:
    """The share of swaps whose difference is no smaller than the observed one, which counts as a swap too."""
    smaller = int(np.count_nonzero(np.abs(swapped) < abs(observed) - 1e-12))
    return (len(swapped) - smaller + 1) / (len(swapped) + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false finding among the tests stays at the level chosen."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
