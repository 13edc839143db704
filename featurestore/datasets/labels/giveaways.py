"""Whether a column only restates the label, so that a classifier that sees it needs nothing else."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from featurestore.datasets.tasks import Task, as_numbers, as_sets

ROWS_PER_VALUE = 3  # with fewer, values fit any labels by chance
FEWEST_ROWS = 30  # likewise for sets and numbers, which have more ways to fit


def gives_away(task: Task, labels: Sequence[str], values: np.ndarray, slack: float = 0.0) -> bool:
    """Whether each value goes with one class, with one label of a set, or with its own range of numbers.

    `values` has a column's value for each labelled row. `slack` is how many rows may not fit, as a share of those
    that wouldn't if all had one value.
    """
    distinct, codes = np.unique(values, return_inverse=True)
    if not 1 < len(distinct) <= len(labels) // ROWS_PER_VALUE or (task != "classes" and len(labels) < FEWEST_ROWS):
        return False
    if task == "regression":
        numbers = as_numbers(labels)
        misfits = _outside_own_range(numbers, codes)
        blind = len(labels) - max(np.bincount(codes).max(), np.unique(numbers, return_counts=True)[1].max())
    else:
        sets = [names or ("",) for names in as_sets(labels)] if task == "multilabel" else [(each,) for each in labels]
        misfits = _without_commonest(sets, codes)
        blind = _without_commonest(sets, np.zeros_like(codes))
    return bool(blind > 0 and misfits <= slack * blind)


def _without_commonest(sets: Sequence[tuple[str, ...]], codes: np.ndarray) -> int:
    """How many rows lack the commonest label of their value."""
    counts = Counter((code, name) for code, names in zip(codes.tolist(), sets, strict=True) for name in names)
    most = Counter[int]()
    for (code, _), count in counts.items():
        most[code] = max(most[code], count)
    return len(sets) - most.total()


def _outside_own_range(numbers: np.ndarray, codes: np.ndarray) -> int:
    """How many rows lie outside the range that their value would have, if the values' ranges didn't overlap."""
    sizes = np.bincount(codes)
    order = np.argsort(np.bincount(codes, numbers) / sizes, kind="stable")
    ends = np.empty_like(sizes)
    ends[order] = np.cumsum(sizes[order])
    rising = np.sort(numbers)
    lows = rising[ends - sizes][codes]
    highs = rising[ends - 1][codes]
    return int(np.count_nonzero((numbers < lows) | (numbers > highs)))
