"""The labelled rows of the splits in use, numbered end to end."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from featurestore.datasets import Dataset, digests
from featurestore.errors import InputError, StaleError
from featurestore.evaluation.folds import Folds, plan_splits, train_split_of
from featurestore.evaluation.groups import fold_groups
from featurestore.evaluation.runs.saving import run_key
from featurestore.probes.stacking.problem import LabelledRows
from featurestore.scores.targets import TARGETS
from featurestore.util.arrays.joins import linked
from featurestore.util.arrays.strings import as_objects


class Pool:
    """The rows that fit, estimate and score, as for any evaluator: train first, then val, then test.

    `usable` marks the rows of each split that have anything to show.

    Attributes:
        train, val, test: Their numbers. Without a val split, val is held out of train. Without a test, that is empty.
        labels: Those of train and val. Test's are not here, so nothing that takes a pool can choose by them.
        searched: How many blocks a search has tried on train's labels already.
    """

    def __init__(self, dataset: Dataset, columns: Sequence[str], usable: Mapping[str, np.ndarray], seed: int) -> None:
        self.dataset = dataset
        self.columns = list(columns)
        self.target = TARGETS[dataset.task]
        self.seed = seed
        self.searched = 0
        labelled = {split: np.flatnonzero(rows & (dataset.rows(split).labels != "")) for split, rows in usable.items()}
        labelled = {split: positions for split, positions in labelled.items() if len(positions)}
        if train_split_of(dataset) not in labelled:
            raise InputError(
                f"The dataset {dataset.name!r} has no labelled train rows with vectors. Add it with a labelled train "
                "split, as in train=FILE test=FILE, or run `fstore materialize --split train`."
            )
        self.plan = plan_splits(dataset, self.columns, labelled, train_split_of(dataset))
        self.folds = Folds(dataset, self.columns, self.plan.train, seed, self.target)
        self._known = dict(rows for rows in (self.plan.train, self.plan.val) if rows)
        self.positions = self._known | dict([self.plan.test] if self.plan.test else [])
        self.labels = np.concatenate(
            [as_objects(dataset.rows(split).labels[rows]) for split, rows in self._known.items()]
        )
        self.classes = self.target.classes(self.labels)
        numbers = np.arange(len(self))
        known = numbers[: len(self.labels)]
        held = known >= len(self.plan.train[1]) if self.plan.val else self.folds.held_out()
        self.train = known[~held]
        self.val = known[held]
        self.test = numbers[len(known) :]
        self.target.encode(self.labels[self.train], self.labels[self.val])  # refuses labels that teach nothing

    def __len__(self) -> int:
        return sum(map(len, self.positions.values()))

    @property
    def splits(self) -> list[str]:
        return list(self.positions)

    def follow(self, dataset: Dataset) -> None:
        """Go on with a later version of the table, such as one that has gained an input. Its rows must be the same."""
        if run_key(dataset, self.splits, None) != run_key(self.dataset, self.splits, None):
            raise StaleError(f"The rows of {dataset.name!r} changed during the search. Run it again; vectors are kept.")
        self.dataset = dataset

    def by_split(self, numbers: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """The positions of some rows, whose numbers ascend, in each split that has any."""
        start = 0
        for split, positions in self.positions.items():
            own = numbers[(numbers >= start) & (numbers < start + len(positions))]
            if len(own):
                yield split, positions[own - start]
            start += len(positions)

    def ids(self, numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([self.dataset.rows(split).ids[rows] for split, rows in self.by_split(numbers)])

    def cells(self, column: str) -> np.ndarray:
        """A column's strings, for all the rows."""
        return np.concatenate([self.dataset.column(column, split)[rows] for split, rows in self.positions.items()])

    def labelled(self, numbers: np.ndarray) -> LabelledRows:
        """Some train and val rows, to learn from."""
        return LabelledRows(self.target, numbers, self._truth[numbers], self._groups[numbers])

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        """The truth of some train and val rows, as the target numbers it."""
        return self._encoded[numbers]

    @cached_property
    def _encoded(self) -> np.ndarray:
        return self.target.encode(self.labels, self.labels[:1])[0]

    @cached_property
    def _truth(self) -> np.ndarray:
        return self.target.as_matrix(self._encoded, self.target.width(self.classes))

    @cached_property
    def _groups(self) -> np.ndarray:
        """Each split's own groups, and those that `--group` names in both."""
        own = []
        named = []
        start = 0
        for split, positions in self._known.items():
            own.append(start + fold_groups(self.dataset, split)[positions])
            start += self.dataset.size(split)
            if (names := self.dataset.rows(split).groups) is not None:
                named.append(digests.of_texts(names[positions].tolist()))
        return linked(np.concatenate(own), np.concatenate(named)) if named else np.concatenate(own)
