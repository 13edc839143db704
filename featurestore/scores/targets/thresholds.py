"""Above which probability a label is given. Rare labels seldom reach one half, so val chooses."""

import numpy as np

from featurestore.scores.targets.platt import logit, platt_scaling, sigmoid

EVEN = 0.5
CLEAR_GAIN = 1.5  # standard errors of F1
OWN_ROWS_REACH = 0.5  # deviations; set on draws of one shot, scored on val
POOLING_SCORES = ("micro_f1", "accuracy")  # which take one threshold for all labels


def choose_thresholds(truth: np.ndarray, probabilities: np.ndarray, score: str) -> np.ndarray:
    """A threshold for each label: its own, for its F1, or one for all where the score pools the labels."""
    if score == "accuracy":
        return np.full(truth.shape[1], _for_whole_rows(truth, probabilities))
    thresholds = np.empty(truth.shape[1])
    own = truth.any(axis=0) & (score != "micro_f1")
    if not own.all():
        pooled = _Cuts(probabilities.ravel())
        thresholds[:] = pooled.threshold(pooled.f1(truth.ravel()).argmax()) if truth.any() else EVEN
    if own.any():
        logits = logit(probabilities[:, own])
        scale, shift = platt_scaling(logits, truth[:, own])
        for label, chances in zip(np.flatnonzero(own), sigmoid(logits * scale + shift).T, strict=True):
            thresholds[label] = _for_one_label(truth[:, label], probabilities[:, label], chances)
    return thresholds


def thresholds_by_share(shares: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The thresholds that give each label to about a share of rows. They need no truth.

    A few rows don't show one label's upper tail, so all labels' logits are standardized and pooled for its shape.
    """
    logits = logit(probabilities)
    varies = np.ptp(logits, axis=0) > 0
    thresholds = np.full(len(shares), EVEN)
    if varies.any():
        means = logits[:, varies].mean(axis=0)
        deviations = logits[:, varies].std(axis=0)
        cuts = np.quantile((logits[:, varies] - means) / deviations, 1 - shares[varies])
        thresholds[varies] = sigmoid(means + deviations * cuts)
    return np.where(shares < 1, thresholds, 0)


def thresholds_from_train(probabilities: np.ndarray) -> np.ndarray:
    """Thresholds from a classifier's own train rows, where none can be held out.

    It is far surer of those than of any new row, so the cut lies only a little above each label's mean logit.
    """
    logits = logit(probabilities)
    cuts = sigmoid(logits.mean(axis=0) + OWN_ROWS_REACH * logits.std(axis=0))
    return np.where(np.ptp(logits, axis=0) > 0, cuts, EVEN)


def _for_one_label(truth: np.ndarray, probabilities: np.ndarray, chances: np.ndarray) -> float:
    """The cut with the best F1 that calibrated chances expect, unless the true labels clearly favour another.

    The cut with the best observed F1 follows the luck of a few rows, and does worse on new ones.
    """
    cuts = _Cuts(probabilities)
    observed = cuts.f1(truth)
    expected = cuts.f1(chances).argmax()
    best = observed.max()
    error = np.sqrt(best * (1 - best) / truth.sum())
    return cuts.threshold(observed.argmax() if best - observed[expected] > CLEAR_GAIN * error else expected)


class _Cuts:
    """The ways to divide rows by their probabilities, from the fewest rows given the label to all of them."""

    def __init__(self, probabilities: np.ndarray) -> None:
        self.order = np.argsort(-probabilities)
        self.sorted = np.append(probabilities[self.order], 0)
        self.lasts = np.flatnonzero(self.sorted[:-1] > self.sorted[1:])  # a probability of 0 is never enough

    def f1(self, truth: np.ndarray) -> np.ndarray:
        hits = np.cumsum(truth[self.order])
        return 2 * hits[self.lasts] / (self.lasts + 1 + hits[-1]) if len(self.lasts) else np.zeros(1)

    def threshold(self, cut: int | np.integer) -> float:
        if not len(self.lasts):
            return EVEN
        return _between(self.sorted[self.lasts[cut] + 1], self.sorted[self.lasts[cut]])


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
