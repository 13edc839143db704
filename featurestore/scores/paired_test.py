"""The paired test for macro-F1, which swaps whole groups."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from featurestore.scores.intervals import Interval, difference_interval, group_numbers
from featurestore.scores.metrics import encode, f1_of_counts

SWAPS = 10_000
MAX_KINDS = 1000
_CELLS_AT_ONCE = 2**22


class _Tally:
    """Per-class counts of each kind of group. Groups with equal outcomes are one kind, so large tests stay cheap."""

    def __init__(self, truth: np.ndarray, predictions: Sequence[np.ndarray], groups: np.ndarray | None) -> None:
        labels, (true_codes, *predicted) = encode(truth, *predictions)
        self.classes = len(labels)
        self.random = np.random.default_rng(0)
        group = group_numbers(groups, len(truth))
        outcome = np.ravel_multi_index([true_codes, *predicted], [self.classes + 1] * (1 + len(predicted)))
        outcomes, outcome = np.unique(outcome, return_inverse=True)
        # A sum of random words tells one bag of outcomes from another.
        bags = np.zeros(group.max() + 1, np.uint64)
        np.add.at(bags, group, self.random.integers(2**64, size=len(outcomes), dtype=np.uint64)[outcome])
        _, examples, self.sizes = np.unique(bags, return_index=True, return_counts=True)
        if len(examples) > MAX_KINDS:
            # Random blocks of whole groups are independent as the groups are, and resampling them costs far less.
            group = self.random.permutation(len(bags))[group] % MAX_KINDS
            examples, self.sizes = np.arange(MAX_KINDS), np.ones(MAX_KINDS, np.int64)
        self.groups = int(self.sizes.sum())
        self.counts = [self._count(group, true_codes, codes)[examples] for codes in predicted]

    def _count(self, group: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> sparse.csr_array:
        hit, answered = truth == predicted, predicted < self.classes
        rows = np.concatenate([group[hit], group, group[answered]])
        columns = np.concatenate([truth[hit], self.classes + truth, self.classes + predicted[answered]])
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(self.groups, 2 * self.classes))

    def macro_f1(self, totals: np.ndarray) -> np.ndarray:
        return np.nanmean(f1_of_counts(totals[..., : self.classes], totals[..., self.classes :]), axis=-1)

    def repeat(self, times: int, draw: Callable[[int], np.ndarray]) -> np.ndarray:
        step = max(1, _CELLS_AT_ONCE // max(len(self.sizes), 2 * self.classes))
        return np.concatenate([draw(min(step, times - done)) for done in range(0, times, step)])


def paired_difference(
    truth: np.ndarray, predicted: np.ndarray, reference: np.ndarray, groups: np.ndarray | None = None
) -> tuple[float, Interval, float]:
    """Macro-F1 minus the reference's, its 95% interval, and the two-sided p-value of swapping the two by group."""
    tally = _Tally(truth, [predicted, reference], groups)
    ours, theirs = (tally.sizes @ counts for counts in tally.counts)
    observed = float(tally.macro_f1(ours) - tally.macro_f1(theirs))
    if tally.groups == 1:
        return observed, (-1.0, 1.0), 1.0
    change = tally.counts[1] - tally.counts[0]

    def draw(times: int) -> np.ndarray:
        moved = tally.random.binomial(tally.sizes, 0.5, size=(times, len(tally.sizes))) @ change
        return tally.macro_f1(ours + moved) - tally.macro_f1(theirs - moved)

    as_large = np.count_nonzero(np.abs(tally.repeat(SWAPS, draw)) >= abs(observed) - 1e-12)
    bounds = difference_interval(truth, predicted, reference, groups)
    return observed, bounds, float(as_large + 1) / (SWAPS + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the chance of any false finding among the tests stays at the level chosen."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
