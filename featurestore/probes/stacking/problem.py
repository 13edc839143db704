"""What a stack is fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from featurestore.scores.targets import Target


@dataclass(frozen=True, eq=False)
class Candidate:
    """A block of numbers that a stack may use.

    Attributes:
        name: What it is called in a run.
        width: How many numbers a row has.
        read: Gives the numbers of some rows, whose numbers ascend.
        present: Which rows have it.
        cost: The work of getting it for a new row, in any unit. Of blocks that are about as good, the cheapest wins.
        counts: Whether its columns count things, such as words or categories. They then keep one scale, and no
            kernel is tried, which would save train rows.
        favoured: Whether it gets every learner, even if ridge finds nothing in it.
        speculative: Whether it is one of many alternatives to the usual blocks, such as a layer. It must then gain more
            than the luckiest of those would.
    """

    name: str
    width: int
    read: Callable[[np.ndarray], np.ndarray]
    present: np.ndarray
    cost: float = 0.0
    counts: bool = False
    favoured: bool = False
    speculative: bool = False


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """The rows to learn from.

    Attributes:
        target: The kind of label.
        numbers: Their ascending numbers, as a `Candidate` knows them.
        truth: One-hot classes, 0 or 1 for each label, or one column of values.
        groups: Equal numbers for rows that are held out together.
    """

    target: Target
    numbers: np.ndarray
    truth: np.ndarray
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def task(self) -> str:
        return self.target.task

    def where(self, chosen: np.ndarray) -> "LabelledRows":
        return replace(self, numbers=self.numbers[chosen], truth=self.truth[chosen], groups=self.groups[chosen])

    def sample(self, most: int, seed: int) -> "LabelledRows":
        """At most so many rows. A smaller sample of one seed lies within a larger one."""
        return self.where(np.sort(np.random.default_rng(seed).permutation(len(self))[:most]))

    def having(self, candidate: Candidate) -> np.ndarray:
        """Which of the rows have a block."""
        return candidate.present[self.numbers]

    def can_try(self, candidate: Candidate) -> bool:
        """Whether a group that has the block can be left out, with another left to learn from."""
        groups = self.groups[self.having(candidate)]
        return bool(candidate.width and len(groups) and (groups != groups[0]).any())
