"""Any number of labels a row."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from featurestore.datasets.tasks import as_sets, join_set
from featurestore.errors import InputError
from featurestore.scores.answers import Answers
from featurestore.scores.metrics import count_labels, log_losses
from featurestore.scores.targets.platt import sigmoid
from featurestore.scores.targets.target import NO_COMMON_LABEL, Outputs, Target, widened
from featurestore.scores.targets.thresholds import EVEN, choose_thresholds
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects


class MultiLabel(Target):
    """The truth is a boolean matrix, with a column for each name in sorted order."""

    task = "multilabel"
    default_score = "macro_f1"
    has_thresholds = True

    def classes(self, labels: np.ndarray) -> np.ndarray:
        return as_objects(sorted(set().union(*as_sets(set(labels.tolist())))))

    def encode(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A val label that train doesn't have gets a column past the last of train's."""
        classes = self.classes(train).tolist()
        if len(set(train.tolist())) < 2:
            raise InputError(f"Every train row is labelled {train[0]}. A classifier needs rows whose labels differ.")
        in_val = set(self.classes(val).tolist())
        unknown = sorted(in_val.difference(classes))
        if unknown and len(unknown) == len(in_val):
            raise InputError(NO_COMMON_LABEL)
        return indicators(train, classes), indicators(val, classes + unknown)

    def as_matrix(self, truth: np.ndarray, width: int) -> np.ndarray:
        return truth[:, :width]

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def thresholds(self, truth: np.ndarray, probabilities: np.ndarray, score: str) -> np.ndarray:
        return choose_thresholds(truth[:, : probabilities.shape[1]], probabilities, score)

    def decide(self, probabilities: np.ndarray, thresholds: np.ndarray | None = None) -> np.ndarray:
        return probabilities > (EVEN if thresholds is None else thresholds)

    def val_answers(self, truth: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray | None) -> Answers:
        unknown = [(0, 0), (0, truth.shape[1] - probabilities.shape[1])]
        return Answers(truth, np.pad(self.decide(probabilities, thresholds), unknown), np.pad(probabilities, unknown))

    def outputs(self, probabilities: np.ndarray, classes: np.ndarray, thresholds: np.ndarray | None = None) -> Outputs:
        label_of = cache(lambda row: join_set(classes[np.frombuffer(row, bool)]))  # few sets occur
        predicted = as_objects(label_of(row.tobytes()) for row in self.decide(probabilities, thresholds))
        return Outputs(predicted, probabilities, classes)

    def losses(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return log_losses(truth[:, : probabilities.shape[1]], probabilities)

    def answers(self, labels: np.ndarray, *outputs: Outputs) -> list[Answers]:
        names = set(self.classes(labels).tolist())
        for each in outputs:
            names.update(self.classes(each.predicted).tolist(), as_objects(each.classes).tolist())
        classes = sorted(names)
        truth = indicators(labels, classes)
        found = []
        for each in outputs:
            places = positions_of(as_objects(each.classes), as_objects(classes))
            probabilities = widened(each.probabilities, places, len(classes))
            found.append(Answers(truth, indicators(each.predicted, classes), probabilities))
        return found

    def values(self, labels: np.ndarray) -> np.ndarray:
        """An unlabelled row gives None."""
        lists = (list(names) if label else None for label, names in zip(labels, as_sets(labels), strict=True))
        return np.fromiter(lists, object, len(labels))

    def majority(self, labels: np.ndarray) -> str:
        counts = count_labels(labels)
        return max(counts, key=counts.__getitem__)

    def breakdown(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        """F1 and the number of true rows, for each label that occurs on either side."""
        classes = self.classes(np.concatenate([labels, predicted])).tolist()
        truth = indicators(labels, classes)
        given = indicators(predicted, classes)
        support = truth.sum(axis=0)
        f1 = 2 * (truth & given).sum(axis=0) / (support + given.sum(axis=0))
        return {
            "f1": dict(zip(classes, f1.tolist(), strict=True)),
            "support": dict(zip(classes, support.tolist(), strict=True)),
        }


def indicators(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Whether each row has each of the names, which must include all that occur."""
    columns = {name: column for column, name in enumerate(classes)}
    sets = as_sets(labels)
    rows = np.repeat(np.arange(len(sets)), [len(names) for names in sets])
    matrix = np.zeros((len(sets), len(classes)), bool)
    matrix[rows, [columns[name] for names in sets for name in names]] = True
    return matrix
