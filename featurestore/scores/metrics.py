"""Counting and numbering labels, and the log-loss."""

from collections import Counter

import numpy as np

from featurestore.util.arrays.strings import as_objects

NO_ANSWER = ""
LEAST_PROBABILITY = float(np.finfo(float).eps)  # keeps the log-loss of a confident mistake finite, as in scikit-learn


def log_losses(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each row's log-loss. For several labels a row, it is the mean over the labels.

    A class number that has no column has no probability.
    """
    if truth.ndim == 2:
        given = np.where(truth, probabilities, 1 - probabilities.astype(float))
        return _surprise(given).mean(axis=1)
    known = (truth >= 0) & (truth < probabilities.shape[1])
    return _surprise(probabilities[np.arange(len(truth)), truth * known] * known)


def _surprise(probabilities: np.ndarray) -> np.ndarray:
    return -np.log(np.nan_to_num(probabilities.astype(float)).clip(min=LEAST_PROBABILITY))


def distinct(labels: np.ndarray) -> np.ndarray:
    """The sorted labels, each once."""
    return as_objects(sorted(set(labels.tolist())))


def encode(*columns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted labels, and each column as numbers into them. No answer gets the number after the last label."""
    lists = [column.tolist() for column in columns]
    labels = sorted(set().union(*lists) - {NO_ANSWER})
    numbers = {label: number for number, label in enumerate([*labels, NO_ANSWER])}
    return as_objects(labels), [np.fromiter(map(numbers.__getitem__, each), np.int64, len(each)) for each in lists]


def count_labels(labels: np.ndarray) -> dict[str, int]:
    return dict(sorted(Counter(labels.tolist()).items()))


def describe_counts(counts: dict[str, int], most: int = 5) -> str:
    """Rows by label in words: 37 labelled '-1', 2 unlabelled. Past `most` labels, the rarer ones are summed."""
    labelled = Counter({name: count for name, count in counts.items() if name})
    shown = dict(labelled.most_common(most))
    parts = [f"{count:,} labelled {name!r}" for name, count in labelled.items() if name in shown]
    if labelled.keys() == {"labelled"}:  # numbers and sets of labels are counted under this one name
        parts = [f"{labelled.total():,} labelled"]
    if others := labelled.total() - sum(shown.values()):
        parts.append(f"{others:,} with other labels")
    if counts.get(""):
        parts.append(f"{counts['']:,} unlabelled")
    return ", ".join(parts)
