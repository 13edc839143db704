"""One label a row."""

from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.scores.answers import UNANSWERED, Answers
from featurestore.scores.f1 import f1_by_class
from featurestore.scores.metrics import NO_ANSWER, count_labels, distinct, encode, log_losses
from featurestore.scores.targets.target import NO_COMMON_LABEL, Outputs, Target, widened
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects, for_caller


class Classes(Target):
    """The truth is a number for each row's class, in sorted order."""

    task = "classes"
    default_score = "macro_f1"

    def classes(self, labels: np.ndarray) -> np.ndarray:
        return distinct(labels)

    def encode(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A val label that train doesn't have gets a number past the last class."""
        classes = self.classes(train)
        if len(classes) < 2:
            raise InputError(
                f"Every train row is labelled {str(classes[0])!r}. A classifier needs two classes or more."
            )
        val_truth = positions_of(val, classes)
        unknown = val_truth < 0
        if unknown.all():
            raise InputError(NO_COMMON_LABEL)
        val_truth[unknown] = len(classes) + positions_of(val[unknown], distinct(val[unknown]))
        return positions_of(train, classes), val_truth

    def as_matrix(self, truth: np.ndarray, width: int) -> np.ndarray:
        return truth[:, None] == np.arange(width)

    def activate(self, logits: np.ndarray) -> np.ndarray:
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def decide(self, probabilities: np.ndarray, thresholds: np.ndarray | None = None) -> np.ndarray:
        """The likeliest class, or with thresholds the one whose probability is the greatest multiple of its own."""
        return (probabilities if thresholds is None else probabilities / thresholds).argmax(axis=1)

    def val_answers(self, truth: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray | None) -> Answers:
        unknown = max(0, int(truth.max()) + 1 - probabilities.shape[1])
        wide = np.pad(probabilities, [(0, 0), (0, unknown)]) if unknown else probabilities
        return Answers(truth, self.decide(probabilities, thresholds), wide)

    def outputs(self, probabilities: np.ndarray, classes: np.ndarray, thresholds: np.ndarray | None = None) -> Outputs:
        return Outputs(classes[self.decide(probabilities, thresholds)], probabilities, classes)

    def losses(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return log_losses(truth, probabilities)

    def answers(self, labels: np.ndarray, *outputs: Outputs) -> list[Answers]:
        columns = [as_objects(each.classes) for each in outputs]
        classes, (truth, *numbered) = encode(labels, *(each.predicted for each in outputs), *columns)
        found = []
        for each, predicted, places in zip(outputs, numbered, numbered[len(outputs) :], strict=False):
            predicted[predicted == len(classes)] = UNANSWERED
            found.append(Answers(truth, predicted, widened(each.probabilities, places, len(classes))))
        return found

    def values(self, labels: np.ndarray) -> np.ndarray:
        return for_caller(labels)

    def majority(self, labels: np.ndarray) -> str:
        counts = count_labels(labels)
        return max(counts, key=counts.__getitem__)

    def breakdown(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        """F1 by class, and the rows by true and predicted label, without zeros."""
        classes, (truth, numbers) = encode(labels, predicted)
        names = [*classes.tolist(), NO_ANSWER]
        f1 = f1_by_class(truth, numbers)[: len(classes)]
        cells, counts = np.unique(truth * len(names) + numbers, return_counts=True)
        confusion: dict[str, dict[str, int]] = {}
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
            row, column = divmod(cell, len(names))
            confusion.setdefault(names[row], {})[names[column]] = count
        return {"f1": dict(zip(classes.tolist(), f1.tolist(), strict=True)), "confusion": confusion}
