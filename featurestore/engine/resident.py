"""What a resident model asks of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from featurestore.datasets.cells import Cell
from featurestore.errors import FstoreError, InputError

Content = tuple[Cell, ...]  # what a model is shown of one row
Outcome = dict[str, np.ndarray] | str  # a content's vector in each view, or else why it has none

TEXTS_AT_ONCE = 4096
IMAGES_AT_ONCE = 64


class ResidentEncoder(ABC):
    """A model under one recipe, which stays loaded and gives fixed `views` of each tower. Threads may share it."""

    def __init__(self, views: Mapping[str, Sequence[str]]) -> None:
        self.views = {tower: list(names) for tower, names in views.items()}

    def embed(self, tower: str, contents: Sequence[Content]) -> list[Outcome]:
        """Each content's outcome, in order. Equal contents are computed once, and a bad one fails only itself."""
        distinct = list(dict.fromkeys(contents))
        outcomes: list[Outcome] = []
        for window in windows_of(distinct):
            outcomes += self._isolating_faults(tower, window)
        by_content = dict(zip(distinct, outcomes, strict=True))
        return [by_content[content] for content in contents]

    @abstractmethod
    def compute(self, tower: str, contents: Sequence[Content]) -> list[Outcome]:
        """The outcomes of one window. It may raise an `FstoreError` on account of any one content."""

    @abstractmethod
    def count_tokens(self, contents: Sequence[Content]) -> list[int]:
        """How many tokens of each content the model reads. They hold texts only."""

    def _isolating_faults(self, tower: str, contents: Sequence[Content]) -> list[Outcome]:
        try:
            return self.compute(tower, contents)
        except FstoreError as error:
            if len(contents) == 1:
                return [str(error).rstrip(".")]
        middle = len(contents) // 2
        return self._isolating_faults(tower, contents[:middle]) + self._isolating_faults(tower, contents[middle:])


def windows_of(contents: Sequence[Content]) -> Iterator[Sequence[Content]]:
    """As many contents at a time as may be in memory once they are prepared."""
    has_images = any(not isinstance(cell, str) for content in contents for cell in content)
    size = IMAGES_AT_ONCE if has_images else TEXTS_AT_ONCE
    return (contents[start : start + size] for start in range(0, len(contents), size))


def vectors_of(outcomes: Sequence[Outcome], view: str) -> np.ndarray:
    """One view of the outcomes as a matrix, for a caller that can't go on without every row."""
    vectors = []
    for number, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise InputError(f"Row {number} can't be embedded: {outcome}. Repair it, or leave it out.")
        vectors.append(outcome[view])
    return np.stack(vectors)
