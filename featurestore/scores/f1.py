"""Macro- and micro-F1 as scikit-learn defines them, with a jackknife that knows their bias with rare classes."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from featurestore.scores.answers import UNANSWERED, Answers
from featurestore.scores.intervals import Jackknife
from featurestore.scores.score import QuickScore, totals_test

# These were set by the simulations of benchmarks/coverage.py.
BIAS_SHARE = 0.6  # the jackknife overstates the bias of a stratified test, whose class sizes don't vary
HIDDEN_BIAS = 1.3  # and understates that of classes in one group or none, whose share of the classes adds this


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The mean F1 of the classes or labels that occur on either side. A row with no answer is a miss."""
    return float(_mean_f1(*_totals(truth, predicted)))


def micro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The F1 of all labels' counts together."""
    hits, mentions = _totals(truth, predicted)
    return float(_mean_f1(hits.sum(keepdims=True), mentions.sum(keepdims=True)))


def f1_by_class(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The F1 of each class number, or each label's column. It is NaN for one that occurs on neither side."""
    return _divided(*_totals(truth, predicted), times=2)


class _Mentions(NamedTuple):
    """Each true label of each row, and then each predicted one."""

    rows: np.ndarray
    classes: np.ndarray
    hits: np.ndarray  # for each true one, whether it was predicted too


@dataclass(frozen=True, kw_only=True)
class F1(QuickScore):
    """It is resampled from each group's counts by class."""

    micro: bool = False  # all labels count as one class

    def in_slice(self, answers: Answers) -> Answers:
        """Macro-F1 averages the slice's own labels. Else each label that a stray answer names would add a zero."""
        if self.micro:
            return answers
        if answers.multilabel:
            own = answers.truth.any(axis=0)
            return replace(answers, predicted=answers.predicted & own) if own.any() else answers
        is_own = np.isin(answers.predicted, answers.truth)
        return replace(answers, predicted=np.where(is_own, answers.predicted, UNANSWERED))

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return answers.right.astype(float)

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        return _jackknife(self(answers), self._mentions(answers), group, one_label=not answers.multilabel)

    def _test(self, answers: Answers, reference: Answers, group: np.ndarray) -> float:
        ours = self._mentions(answers)
        theirs = self._mentions(reference)
        classes = int(max(ours.classes.max(), theirs.classes.max())) + 1
        counts = [_counts(each, len(answers), classes) for each in (ours, theirs)]
        return totals_test(counts[0], counts[1], group, lambda totals: _mean_f1(*np.hsplit(totals, 2)))

    def _mentions(self, answers: Answers) -> _Mentions:
        if answers.multilabel:
            true_rows, true = np.nonzero(answers.truth)
            predicted_rows, predicted = np.nonzero(answers.predicted)
            hits = answers.predicted[true_rows, true]
        else:
            true_rows = np.arange(len(answers))
            true = answers.truth
            predicted_rows = np.flatnonzero(answers.predicted != UNANSWERED)
            predicted = answers.predicted[predicted_rows]
            hits = answers.right
        classes = np.concatenate([true, predicted])
        return _Mentions(
            np.concatenate([true_rows, predicted_rows]), np.zeros_like(classes) if self.micro else classes, hits
        )


def _totals(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By class, the true positives, and the true plus the predicted rows."""
    if truth.ndim == 2:
        return (truth & predicted).sum(axis=0), truth.sum(axis=0) + predicted.sum(axis=0)
    mentions = np.bincount(np.concatenate([truth, predicted[predicted != UNANSWERED]]))
    return np.bincount(truth[truth == predicted], minlength=len(mentions)), mentions


def _mean_f1(hits: np.ndarray, mentions: np.ndarray) -> np.ndarray:
    """Over the last axis, leaving out the classes that are never mentioned."""
    f1 = 2 * hits / np.maximum(mentions, 1)
    return _divided(f1.sum(axis=-1), np.count_nonzero(mentions, axis=-1))


def _divided(above: np.ndarray, below: np.ndarray, times: int = 1) -> np.ndarray:
    return np.divide(times * above, below, out=np.full(np.shape(above), np.nan), where=below > 0)


def _counts(mentions: _Mentions, rows: int, classes: int) -> Any:
    """A sparse matrix that has, for each row, its hits by class and then its mentions by class."""
    from scipy import sparse

    hit = np.flatnonzero(mentions.hits)
    lines = np.concatenate([mentions.rows[hit], mentions.rows])
    columns = np.concatenate([mentions.classes[hit], classes + mentions.classes])
    return sparse.csr_array((np.ones(len(lines)), (lines, columns)), shape=(rows, 2 * classes))


def _jackknife(score: float, mentioned: _Mentions, group: np.ndarray, one_label: bool) -> Jackknife:
    """Leave out each group. It is linear in the rows, since it works on the pairs of group and class that occur."""
    classes = mentioned.classes.max() + 1
    cells, places = np.unique(group[mentioned.rows] * classes + mentioned.classes, return_inverse=True)
    cell_group, cell_class = np.divmod(cells, classes)
    true_places = places[: len(mentioned.hits)]
    cell_true = np.bincount(true_places, minlength=len(cells))
    cell_hits = np.bincount(true_places[mentioned.hits], minlength=len(cells))
    cell_mentions = np.bincount(places)
    hits = np.bincount(cell_class, cell_hits)
    mentions = np.bincount(cell_class, cell_mentions)
    f1 = 2 * hits / np.maximum(mentions, 1)
    seen = np.count_nonzero(mentions)

    def change(more_hits: np.ndarray, more_mentions: np.ndarray) -> np.ndarray:
        """In the F1 of each cell's class."""
        changed = 2 * (hits[cell_class] + more_hits) / np.maximum(mentions[cell_class] + more_mentions, 1)
        return changed - f1[cell_class]

    def by_group(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell_group, values, minlength=group.max() + 1)

    removal = change(-cell_hits, -cell_mentions)
    vanishes = cell_mentions == mentions[cell_class]
    # The jackknife's own estimate of the bias takes the class sizes to vary.
    hidden = 1 - np.count_nonzero(np.bincount(cell_class[cell_true > 0]) > 1) / seen
    bias = (BIAS_SHARE + HIDDEN_BIAS * hidden) * group.max() * by_group(removal * ~vanishes).mean() / seen
    # With fixed class sizes, only F1's curvature in the hits and in the false alarms biases it.
    recall = (hits / np.maximum(np.bincount(cell_class, cell_true), 1))[cell_class]
    extra_hits = cell_hits - recall * cell_true
    alarms = cell_mentions - cell_true - cell_hits
    linear = (f1[cell_class] * (extra_hits + alarms) - 2 * extra_hits) / mentions[cell_class]
    curvature = change(-extra_hits, -extra_hits - alarms) - linear
    # With one label a row, a hit that goes wrong is also a false alarm, which costs this much on average.
    false_alarm = f1.sum() / mentions.sum() if one_label else 0
    return Jackknife(
        score=score,
        biases=np.array([bias, curvature.sum() / seen]),  # if the class sizes vary, and if they are fixed
        without=(f1.sum() + by_group(removal)) / np.maximum(seen - by_group(vanishes), 1),
        fall=by_group(cell_hits * false_alarm - change(-cell_hits, -cell_hits)) / seen,
        rise=by_group(change(cell_true - cell_hits, 2 * cell_true - cell_mentions)) / seen,
    )
