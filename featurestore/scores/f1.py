"""Macro-F1 as scikit-learn defines it, with a jackknife that knows its bias where classes have few rows."""

import numpy as np
from scipy import sparse

from featurestore.scores.answers import UNANSWERED, Answers
from featurestore.scores.intervals import Jackknife, group_numbers
from featurestore.scores.paired_test import Swaps
from featurestore.scores.score import Score

# These were set by the simulations of benchmarks/coverage.py.
BIAS_SHARE = 0.6  # the jackknife overstates the bias of a stratified test, whose class sizes don't vary
HIDDEN_BIAS = 1.3  # and understates that of classes in one group or none, whose share of the classes adds this


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The mean F1 of the class numbers that occur on either side. A row with no answer is a miss, and adds no class."""
    f1 = f1_by_class(truth, predicted)
    return float(f1[~np.isnan(f1)].mean())


def f1_by_class(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The F1 of each class number. It is NaN for a class that occurs on neither side."""
    mentions = np.bincount(np.concatenate([truth, predicted[predicted != UNANSWERED]]))
    return _f1_of_counts(np.bincount(truth[truth == predicted], minlength=len(mentions)), mentions)


class MacroF1(Score):
    """It is resampled from each group's counts by class."""

    def _units(self, groups: np.ndarray | None, rows: int) -> np.ndarray:
        return group_numbers(groups, rows)

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return (answers.truth == answers.predicted).astype(float)

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        return _jackknife(answers.truth, answers.predicted, group)

    def _swapped(self, answers: Answers, reference: Answers, group: np.ndarray) -> np.ndarray:
        columns = [answers.truth, answers.predicted, reference.predicted]
        classes = _count_classes(*columns)
        outcomes = np.ravel_multi_index(columns, [classes + 1] * len(columns), mode="wrap")
        swaps = Swaps(np.unique(outcomes, return_inverse=True)[1], group)
        ours = _counts(answers, classes)
        theirs = _counts(reference, classes)
        our_totals = ours.sum(axis=0)
        their_totals = theirs.sum(axis=0)

        def score(totals: np.ndarray) -> np.ndarray:
            return np.nanmean(_f1_of_counts(totals[:, :classes], totals[:, classes:]), axis=1)

        changes = swaps.of_kinds(theirs - ours)
        return swaps.draw(changes, lambda moved: score(our_totals + moved) - score(their_totals - moved))


def _f1_of_counts(hits: np.ndarray, mentions: np.ndarray) -> np.ndarray:
    """F1 from true positives, and from true plus predicted rows."""
    return np.divide(2 * hits, mentions, out=np.full(hits.shape, np.nan), where=mentions > 0)


def _count_classes(*columns: np.ndarray) -> int:
    return int(max(column.max() for column in columns)) + 1


def _counts(answers: Answers, classes: int) -> sparse.csr_array:
    """For each row, its hits by class and then its mentions by class."""
    truth = answers.truth
    hit = np.flatnonzero(truth == answers.predicted)
    answered = np.flatnonzero(answers.predicted != UNANSWERED)
    rows = np.concatenate([hit, np.arange(len(truth)), answered])
    columns = np.concatenate([truth[hit], classes + truth, classes + answers.predicted[answered]])
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(truth), 2 * classes))


def _jackknife(truth: np.ndarray, predicted: np.ndarray, group: np.ndarray) -> Jackknife:
    """Leave out each group. It is linear in the rows, since it works on the pairs of group and class that occur."""
    classes = _count_classes(truth, predicted)
    answered = predicted != UNANSWERED
    keys = np.concatenate([group * classes + truth, (group * classes + predicted)[answered]])
    cells, places = np.unique(keys, return_inverse=True)
    cell_group, cell_class = np.divmod(cells, classes)
    true_places = places[: len(truth)]
    cell_true = np.bincount(true_places, minlength=len(cells))
    cell_hits = np.bincount(true_places[truth == predicted], minlength=len(cells))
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
        return np.bincount(cell_group, values)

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
    # A hit that goes wrong is also a false alarm for another class, which costs this much on average.
    false_alarm = f1.sum() / mentions.sum()
    return Jackknife(
        score=macro_f1(truth, predicted),
        biases=np.array([bias, curvature.sum() / seen]),  # if the class sizes vary, and if they are fixed
        without=(f1.sum() + by_group(removal)) / np.maximum(seen - by_group(vanishes), 1),
        fall=by_group(cell_hits * false_alarm - change(-cell_hits, -cell_hits)) / seen,
        rise=by_group(change(cell_true - cell_hits, 2 * cell_true - cell_mentions)) / seen,
    )
