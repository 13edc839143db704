"""What is asked of a method besides its score on the dataset's own splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.util.names import slug

Shots = int | Sequence[int]
Columns = str | Sequence[str]
Where = str | Sequence[str] | Mapping[str, Any]
DRAWS = 10
MOST_DRAWS = 1000


@dataclass(frozen=True)
class Question:
    """The options of one run that choose its rows, and slice its scores."""

    shots: int | None = None
    draws: int = 1
    cv: int | None = None
    by: tuple[str, ...] = ()
    where: tuple[str, ...] = ()  # each as COL=VALUE

    @property
    def options(self) -> dict[str, Any]:
        """As a run records them. They are part of its key, so those that were not given go unnamed."""
        options = {"shots": self.shots, "draws": self.shots and self.draws, "cv": self.cv}
        options |= {"by": list(self.by), "where": list(self.where)}  # type: ignore[dict-item]
        return {name: value for name, value in options.items() if value}

    @property
    def columns(self) -> list[str]:
        """The table's columns that it reads."""
        return [*self.by, *(condition.partition("=")[0] for condition in self.where)]

    def check(self, dataset: Dataset) -> None:
        """Refuse what can't be asked of a dataset, such as a column or a value that it lacks."""
        for column in self.by:
            dataset.column_name(column)
        dataset.matches(self.where, dataset.splits[0])
        if self.shots == 1 and dataset.task == "regression":
            raise InputError("For numbers, --shots counts the rows in all, and a fit needs 2 or more. Raise it.")


PLAIN = Question()


def questions(
    shots: Shots = (), draws: int | None = None, cv: int | None = None, by: Columns = (), where: Where = ()
) -> list[Question]:
    """A question for each number of shots, or a single one with none."""
    from featurestore.datasets.columns import conditions

    counts = np.ravel(np.array(() if shots is None else shots, object)).tolist()
    if not all(_is_whole(count) and count >= 1 for count in counts):
        raise InputError("--shots must be a whole number, 1 or more.")
    if draws is not None and not counts:
        raise InputError("--draws repeats a few-shot draw, so it needs --shots N.")
    if draws is not None and not (_is_whole(draws) and 1 <= draws <= MOST_DRAWS):
        raise InputError(f"--draws must be a whole number from 1 to {MOST_DRAWS}.")
    if cv is not None and not (_is_whole(cv) and cv >= 2):
        raise InputError("--cv is the number of folds: a whole number, 2 or more.")
    folds = None if cv is None else int(cv)
    sliced = tuple(dict.fromkeys(map(slug, [by] if isinstance(by, str) else by or ())))
    filters = tuple(f"{slug(column)}={value}" for column, value in conditions(where))
    if not counts:
        return [Question(cv=folds, by=sliced, where=filters)]
    return [Question(int(count), int(draws or DRAWS), folds, sliced, filters) for count in sorted(set(counts))]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
