"""F1 and confusion counts, defined as scikit-learn defines them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

NO_ANSWER = ""
LEAST_PROBABILITY = 1e-15  # keeps the log-loss of a confident mistake finite


@dataclass(frozen=True)
class Scores:
    macro_f1: float
    accuracy: float
    f1: dict[str, float]
    confusion: dict[str, dict[str, int]]  # true label -> predicted label -> rows; zeros are left out


def score(truth: np.ndarray, predicted: np.ndarray) -> Scores:
    """Scores over the labels that occur on either side. A row with no answer is a miss, and adds no class."""
    labels, (true_codes, predicted_codes) = encode(truth, predicted)
    f1 = _f1_by_class(true_codes, predicted_codes, len(labels))
    names = [*labels.tolist(), NO_ANSWER]
    cells, counts = np.unique(true_codes * len(names) + predicted_codes, return_counts=True)
    confusion: dict[str, dict[str, int]] = {}
    for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
        confusion.setdefault(names[cell // len(names)], {})[names[cell % len(names)]] = count
    accuracy = float(np.mean(true_codes == predicted_codes))
    return Scores(float(f1.mean()), accuracy, dict(zip(labels.tolist(), f1.tolist(), strict=True)), confusion)


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Macro-F1 of class numbers."""
    return float(np.nanmean(_f1_by_class(truth, predicted, int(max(truth.max(), predicted.max())) + 1)))


def log_losses(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each row's log-loss. A class number that has no column has no probability."""
    known = (truth >= 0) & (truth < probabilities.shape[1])
    given = probabilities[np.arange(len(truth)), truth * known] * known
    return -np.log(np.nan_to_num(given).clip(min=LEAST_PROBABILITY))


def strings(values: Sequence[str] | np.ndarray) -> np.ndarray:
    """An array of Python strings. NumPy's own would pad each to the longest, and scikit-learn refuses StringDType."""
    return np.asarray(values, object)


def distinct(labels: np.ndarray) -> np.ndarray:
    """The sorted labels, each once."""
    return strings(sorted(set(labels.tolist())))


def encode(*columns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted labels, and each column as numbers into them. No answer gets the number after the last label."""
    lists = [column.tolist() for column in columns]
    labels = sorted(set().union(*lists) - {NO_ANSWER})
    numbers = {label: number for number, label in enumerate([*labels, NO_ANSWER])}
    return strings(labels), [np.fromiter(map(numbers.__getitem__, each), np.int64, len(each)) for each in lists]


def f1_of_counts(hits: np.ndarray, mentions: np.ndarray) -> np.ndarray:
    """F1 from true positives and from true plus predicted rows. NaN for a class that occurs on neither side."""
    return np.divide(2 * hits, mentions, out=np.full(hits.shape, np.nan), where=mentions > 0)


def count_labels(labels: np.ndarray) -> dict[str, int]:
    return dict(sorted(Counter(labels.tolist()).items()))


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name or 'unlabelled'}" for name, count in counts.items())


def _f1_by_class(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    hits = np.bincount(truth[truth == predicted], minlength=classes)
    mentions = np.bincount(np.concatenate([truth, predicted]), minlength=classes)[:classes]
    return f1_of_counts(hits, mentions)
