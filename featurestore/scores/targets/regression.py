"""A number a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore.datasets.tasks import as_numbers
from featurestore.errors import InputError
from featurestore.scores.answers import Answers
from featurestore.scores.targets.target import Outputs, Target
from featurestore.util.arrays.strings import as_objects


class Regression(Target):
    """The truth is the numbers themselves, in the table's units."""

    task = "regression"
    default_score = "spearman"

    def classes(self, labels: np.ndarray) -> np.ndarray:
        return as_objects([])

    def width(self, classes: Sequence[str] | np.ndarray) -> int:
        return 1

    def encode(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        truth = as_numbers(train)
        if truth.min() == truth.max():
            raise InputError(f"Every train row has the value {truth[0]:g}. Regression needs values that differ.")
        return truth, as_numbers(val)

    def as_matrix(self, truth: np.ndarray, width: int) -> np.ndarray:
        return truth[:, None]

    def activate(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def decide(self, probabilities: np.ndarray, thresholds: np.ndarray | None = None) -> np.ndarray:
        return probabilities[:, 0].astype(np.float64)

    def val_answers(self, truth: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray | None) -> Answers:
        return Answers(truth, self.decide(probabilities))

    def outputs(self, probabilities: np.ndarray, classes: np.ndarray, thresholds: np.ndarray | None = None) -> Outputs:
        return Outputs(as_objects(map(repr, self.decide(probabilities).tolist())))

    def losses(self, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return np.square(truth - self.decide(probabilities))

    def answers(self, labels: np.ndarray, *outputs: Outputs) -> list[Answers]:
        truth = as_numbers(labels)
        return [Answers(truth, as_numbers(each.predicted)) for each in outputs]

    def values(self, labels: np.ndarray) -> np.ndarray:
        """An unlabelled row gives NaN."""
        return as_numbers(labels)

    def majority(self, labels: np.ndarray) -> str:
        return repr(float(as_numbers(labels).mean()))

    def breakdown(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        return {}
