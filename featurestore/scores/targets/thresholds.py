"""Above which probability a label is given. Rare labels seldom reach one half, so val chooses."""

import numpy as np

EVEN = 0.5


def choose_thresholds(truth: np.ndarray, probabilities: np.ndarray, score: str) -> np.ndarray:
    """A threshold for each label: its own, for its best F1, or one for all where the score pools the labels."""
    if score == "accuracy":
        return np.full(truth.shape[1], _for_whole_rows(truth, probabilities))
    thresholds = np.empty(truth.shape[1])
    own = truth.any(axis=0) & (score != "micro_f1")
    if not own.all():
        thresholds[:] = _for_f1(truth.ravel(), probabilities.ravel())
    for label in np.flatnonzero(own):
        thresholds[label] = _for_f1(truth[:, label], probabilities[:, label])
    return thresholds


def _for_f1(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Midway between the last true row that is worth taking and the next lower probability."""
    positives = np.sort(probabilities[truth & (probabilities > 0)])
    if not len(positives):
        return EVEN
    ordered = np.sort(probabilities)
    below = np.searchsorted(ordered, positives)
    hits = len(positives) - np.searchsorted(positives, positives)
    best = np.argmax(hits / (len(ordered) - below + truth.sum()))
    lower = ordered[below[best] - 1] if below[best] else 0.0
    return _between(lower, positives[best])


def _for_whole_rows(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """The threshold at which most rows get exactly their labels. Each row is right within one range."""
    lows = np.where(truth, 0, probabilities).max(axis=1)
    highs = np.where(truth, probabilities, 1).min(axis=1)
    possible = lows < highs
    if not possible.any():
        return EVEN
    lows = np.sort(lows[possible])
    highs = np.sort(highs[possible])
    ended = np.searchsorted(highs, lows, side="right")
    best = np.argmax(np.searchsorted(lows, lows, side="right") - ended)
    return _between(lows[best], highs[ended[best]])


def _between(low: float, high: float) -> float:
    """A number from `low` up to but without `high`, even where they are neighbouring floats."""
    middle = (float(low) + float(high)) / 2
    return middle if middle < float(high) else float(low)
