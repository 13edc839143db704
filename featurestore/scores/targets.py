"""A target as a value: how one kind of label becomes numbers, and how a classifier's outputs become answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from featurestore.errors import InputError
from featurestore.scores.answers import UNANSWERED, Answers
from featurestore.scores.f1 import f1_by_class
from featurestore.scores.metrics import NO_ANSWER, count_labels, distinct, encode, log_losses
from featurestore.util.joins import positions_of
from featurestore.util.strings import as_objects


class Outputs(NamedTuple):
    """What a classifier gave for some rows, in the table's own labels."""

    predicted: np.ndarray
    probabilities: np.ndarray | None = None
    classes: Sequence[str] | np.ndarray = ()  # of the probabilities' columns


class Target(Protocol):
    """All that depends on the kind of label. *Labels* are as the table holds them, and *truth* is them as numbers."""

    task: str
    default_score: str

    def classes(self, labels: np.ndarray) -> np.ndarray:
        """The names of the outputs that a classifier of these labels has."""

    def encode(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The truth of train and of val. Labels that nothing can be learnt from are an error."""

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Predictions, numbered as the truth is."""

    def decode(self, predicted: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Predictions as labels."""

    def losses(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Each row's loss, which breaks ties between equal scores."""

    def answers(self, labels: np.ndarray, *outputs: Outputs) -> list[Answers]:
        """The answers of one or more classifiers to the same rows, numbered alike."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A number for each set of rows that folds should share out evenly; -1 for an unlabelled row."""

    def majority(self, labels: np.ndarray) -> Any:
        """The best answer for one who can't see the row."""

    def breakdown(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        """The fields of a run that say where it fails."""


class Classes:
    """One label a row. Classes are numbered in sorted order."""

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
            raise InputError(
                "Train and val have no label in common. Spell the labels alike, and add the dataset again."
            )
        val_truth[unknown] = len(classes) + positions_of(val[unknown], distinct(val[unknown]))
        return positions_of(train, classes), val_truth

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def decode(self, predicted: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return classes[predicted]

    def losses(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return log_losses(truth, probabilities)

    def answers(self, labels: np.ndarray, *outputs: Outputs) -> list[Answers]:
        columns = [as_objects(each.classes) for each in outputs]
        classes, (truth, *numbered) = encode(labels, *(each.predicted for each in outputs), *columns)
        found = []
        for each, predicted, places in zip(outputs, numbered, numbered[len(outputs) :], strict=False):
            predicted[predicted == len(classes)] = UNANSWERED
            found.append(Answers(truth, predicted, _widened(each.probabilities, places, len(classes))))
        return found

    def strata(self, labels: np.ndarray) -> np.ndarray:
        classes, (numbers,) = encode(labels)
        return np.where(numbers == len(classes), -1, numbers)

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


def _widened(probabilities: np.ndarray | None, places: np.ndarray, classes: int) -> np.ndarray | None:
    """With a column for every class. Those that the classifier doesn't know have no probability."""
    if probabilities is None or np.array_equal(places, np.arange(classes)):
        return probabilities
    widened = np.zeros((len(probabilities), classes))
    widened[:, places] = probabilities
    return widened


CLASSES = Classes()
TARGETS: dict[str, Target] = {target.task: target for target in (CLASSES,)}
