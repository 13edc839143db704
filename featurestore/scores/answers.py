"""What a score is computed from."""

from dataclasses import dataclass

import numpy as np

UNANSWERED = -1  # the class number of a row that got no answer


@dataclass(frozen=True, eq=False)
class Answers:
    """A classifier's answers beside the truth, as numbers, with a line for each row. A `Target` makes them."""

    truth: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None = None  # a column for each class number

    def __len__(self) -> int:
        return len(self.truth)

    def where(self, chosen: np.ndarray) -> "Answers":
        probabilities = None if self.probabilities is None else self.probabilities[chosen]
        return Answers(self.truth[chosen], self.predicted[chosen], probabilities)

    def swapped(self, other: "Answers", chosen: np.ndarray) -> "Answers":
        """These answers, with the other's in the chosen rows."""
        predicted = self.predicted.copy()
        predicted[chosen] = other.predicted[chosen]
        if self.probabilities is None or other.probabilities is None:
            return Answers(self.truth, predicted)
        return Answers(self.truth, predicted, np.where(chosen[:, None], other.probabilities, self.probabilities))
