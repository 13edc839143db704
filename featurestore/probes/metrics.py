"""F1 and confusion counts, defined as scikit-learn defines them."""

from dataclasses import dataclass

import numpy as np

NO_ANSWER = ""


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


def encode(*columns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted labels, and each column as numbers into them. No answer gets the number after the last label."""
    labels = np.unique(np.concatenate([np.unique(column) for column in columns]))
    labels = labels[labels != NO_ANSWER]
    return labels, [np.where(column == NO_ANSWER, len(labels), np.searchsorted(labels, column)) for column in columns]


def f1_of_counts(hits: np.ndarray, mentions: np.ndarray) -> np.ndarray:
    """F1 from true positives and from true plus predicted rows. NaN for a class that occurs on neither side."""
    return np.divide(2 * hits, mentions, out=np.full(hits.shape, np.nan), where=mentions > 0)


def count_labels(labels: np.ndarray) -> dict[str, int]:
    names, counts = np.unique(labels, return_counts=True)
    return dict(zip(names.tolist(), counts.tolist(), strict=True))


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name or 'unlabelled'}" for name, count in counts.items())


def _f1_by_class(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    hits = np.bincount(truth[truth == predicted], minlength=classes)
    mentions = np.bincount(np.concatenate([truth, predicted]), minlength=classes)[:classes]
    return f1_of_counts(hits, mentions)
