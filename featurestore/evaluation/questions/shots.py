"""Few-shot draws: the few train rows that a classifier is given, and those among them that stand in for val."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.tasks import Task, as_numbers, as_sets, strata

HELD_OUT = 5  # one in so many of a draw's rows chooses the settings
NAMED_LABELS = 3


def draw(task: Task, ids: np.ndarray, labels: np.ndarray, shots: int, seed: Sequence[int]) -> np.ndarray:
    """The positions of `shots` rows of each class or label, or for regression of `shots` rows in all.

    A row's luck depends on its id and the seed alone. So setups draw the same rows, whatever the table's order, and
    a larger draw of classes or labels holds the smaller one.
    """
    order = np.argsort(digests.of_texts([f"{list(seed)} {name}" for name in ids.tolist()]), kind="stable")
    if task == "regression":
        return order[_across_the_range(as_numbers(labels[order]), shots)]
    counts: Counter[str] = Counter()
    taken = []
    for position, names in zip(order.tolist(), _names(task, labels[order]), strict=True):
        if any(counts[name] < shots for name in names):
            counts.update(names)
            taken.append(position)
    return np.array(taken, np.int64)


def held_within(task: Task, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Which rows of a draw stand in for val: a fifth of each stratum, and none where a stratum has a single row.

    If the draw has too few rows to spare any, none is marked.
    """
    stratum = strata(task, labels)
    held = np.zeros(len(labels), bool)
    for each in np.unique(stratum):
        rows = np.flatnonzero(stratum == each)
        if len(rows) > 1:
            held[rows[: max(1, round(len(rows) / HELD_OUT))]] = True
    # A row whose group also fits would reward remembering.
    held &= ~np.isin(groups, groups[~held])
    return held if min(held.sum(), (~held).sum()) >= 2 else np.zeros_like(held)


def shortage(task: Task, labels: np.ndarray, shots: int) -> str | None:
    """A note, if train has fewer rows than a draw asks for."""
    if task == "regression":
        return f"Train has {len(labels):,} rows, fewer than {shots:,} shots." if len(labels) < shots else None
    counts = Counter(name for names in _names(task, labels) for name in names if name)
    short = sorted(name for name, count in counts.items() if count < shots)
    if not short:
        return None
    named = ", ".join(map(repr, short[:NAMED_LABELS]))
    if len(short) > NAMED_LABELS:
        named += f" and {len(short) - NAMED_LABELS:,} more"
    return f"Train has fewer than {shots:,} rows of {named}, so each draw takes all of those."


def _names(task: Task, labels: np.ndarray) -> list[tuple[str, ...]]:
    """What each row counts towards. Rows with an empty set are drawn like a label of their own."""
    if task == "multilabel":
        return [names or ("",) for names in as_sets(labels)]
    return [(label,) for label in labels.tolist()]


def _across_the_range(numbers: np.ndarray, count: int) -> np.ndarray:
    """The first row of each of `count` equal shares of the rows, from the lowest numbers to the highest."""
    shares = np.array_split(np.argsort(numbers, kind="stable"), min(count, len(numbers)))
    return np.sort([share.min() for share in shares])
