"""What every kind of target provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from featurestore.datasets.tasks import Task, strata
from featurestore.scores.answers import Answers

NO_COMMON_LABEL = (
    "Train and val have no label in common. If each class lies in one group or one split, add the dataset "
    "again with --group '' --split '' --resplit. If the splits spell their labels differently, repair that."
)


class Outputs(NamedTuple):
    """What a classifier gave for some rows, in the table's own labels."""

    predicted: np.ndarray
    probabilities: np.ndarray | None = None
    classes: Sequence[str] | np.ndarray = ()  # of the probabilities' columns


class Target(ABC):
    """All that depends on the kind of label. *Labels* are as the table holds them, and *truth* is them as numbers.

    A classifier gives *probabilities*, with a column for each class. In regression, their one column is the prediction.
    """

    task: Task
    default_score: str
    has_thresholds = False

    @abstractmethod
    def classes(self, labels: np.ndarray) -> np.ndarray:
        """The sorted names that occur in some labels. Numbers have none."""

    def width(self, classes: Sequence[str] | np.ndarray) -> int:
        """How many columns a classifier gives."""
        return len(classes)

    @abstractmethod
    def encode(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The truth of train and of val. Labels that nothing can be learnt from are an error."""

    @abstractmethod
    def as_matrix(self, truth: np.ndarray, width: int) -> np.ndarray:
        """The probabilities that a perfect classifier would give."""

    @abstractmethod
    def activate(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities from the numbers of a last linear layer."""

    def thresholds(self, truth: np.ndarray, probabilities: np.ndarray, score: str) -> np.ndarray | None:
        """The thresholds that suit a score on these val rows, if the target has any."""
        return None

    @abstractmethod
    def decide(self, probabilities: np.ndarray, thresholds: np.ndarray | None = None) -> np.ndarray:
        """Predictions, numbered as the truth is."""

    @abstractmethod
    def val_answers(self, truth: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray | None) -> Answers:
        """Answers to rows that `encode` numbered. A class that train doesn't have is never predicted."""

    @abstractmethod
    def outputs(self, probabilities: np.ndarray, classes: np.ndarray, thresholds: np.ndarray | None = None) -> Outputs:
        """Predictions as labels, with their probabilities."""

    @abstractmethod
    def losses(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Each row's loss, which breaks ties between equal scores."""

    @abstractmethod
    def answers(self, labels: np.ndarray, *outputs: Outputs) -> list[Answers]:
        """The answers of one or more classifiers to the same rows, numbered alike."""

    @abstractmethod
    def values(self, labels: np.ndarray) -> np.ndarray:
        """Labels as a program wants them: strings, lists of strings, or floats."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A number for each set of rows that folds should share out evenly; -1 for an unlabelled row."""
        return strata(self.task, labels)

    @abstractmethod
    def majority(self, labels: np.ndarray) -> str:
        """The best answer for one who can't see the row."""

    @abstractmethod
    def breakdown(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        """The fields of a run that say where it fails."""


def widened(probabilities: np.ndarray | None, places: np.ndarray, classes: int) -> np.ndarray | None:
    """With a column for every class. Those that the classifier doesn't know have no probability."""
    if probabilities is None or np.array_equal(places, np.arange(classes)):
        return probabilities
    wide = np.zeros((len(probabilities), classes))
    wide[:, places] = probabilities
    return wide
