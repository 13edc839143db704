"""What a score is computed from."""

from dataclasses import dataclass

import numpy as np

UNANSWERED = -1  # the class number of a row that got no answer


@dataclass(frozen=True, eq=False)
class Answers:
    """A classifier's answers beside the truth, as numbers, with a line for each row. A `Target` makes them.

    For classes, `truth` and `predicted` are class numbers. For several labels a row, they are booleans with a column
    for each label. For regression they are floats, and there are no probabilities.
    """

    truth: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None = None  # a column for each class or label

    def __len__(self) -> int:
        return len(self.truth)

    def where(self, chosen: np.ndarray) -> "Answers":
        probabilities = None if self.probabilities is None else self.probabilities[chosen]
        return Answers(self.truth[chosen], self.predicted[chosen], probabilities)

    @property
    def multilabel(self) -> bool:
        return self.truth.ndim == 2

    @property
    def right(self) -> np.ndarray:
        """Whether each row got just its label, or just its labels."""
        equal = self.truth == self.predicted
        return equal.all(axis=1) if self.multilabel else equal
