"""Which rows fit, which choose and which score, whatever splits a dataset has. Every evaluator decides it here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.groups import FOLDS, fold_groups, row_contents
from featurestore.evaluation.leaks import copies, enough_without, stands_in
from featurestore.scores.targets import CLASSES, Target
from featurestore.util.arrays.strings import as_objects

Rows = tuple[str, np.ndarray]  # a split, and positions in it


@dataclass(frozen=True)
class SplitPlan:
    """The rows that fit, choose and score."""

    train: Rows
    val: Rows | None  # without it, a fifth of train is held out
    test: Rows | None  # without it, train is cross-validated
    notes: list[str]

    @property
    def protocol(self) -> str:
        if self.test is None:
            return "cross-validation"
        return "holdout" if self.val is None else "splits"


def check_labelled(dataset: Dataset) -> None:
    """Refuse a dataset in which no row has a label."""
    if not any(map(dataset.labelled, dataset.splits)):
        raise InputError(f"The dataset {dataset.name!r} has no labels. Add it again with --label COLUMN.")


def train_split_of(dataset: Dataset) -> str:
    """The split to learn from: train, or a dataset's only one."""
    return dataset.splits[0] if len(dataset.splits) == 1 else "train"


def plan_splits(
    dataset: Dataset,
    columns: Sequence[str],
    usable: Mapping[str, np.ndarray],
    train_split: str = "train",
    where: Sequence[str] = (),
) -> SplitPlan:
    """Choose val and test. `usable` has the positions of the labelled rows of each split that has any."""
    train = (train_split, usable[train_split])
    others = {split: (split, usable[split]) for split in ("val", "test") if split in usable and split != train_split}
    val = others.get("val")
    test = others.get("test")
    held_out = "a fifth of train is held out to choose on"
    if val and test:
        # A val row that shows what a train row shows would reward remembering.
        copied = copies(dataset, columns, train, val)
        notes = [copies_note(copied)] if copied.any() else []
        return SplitPlan(train, ("val", val[1][~copied]) if enough_without(copied) else None, test, notes)
    if test:
        return SplitPlan(train, None, test, [f"{_why_missing(dataset, 'val', where)}, so {held_out}."])
    no_test = _why_missing(dataset, "test", where)
    if val:
        return SplitPlan(train, None, val, [f"{no_test}, so val is scored as the test, and {held_out}."])
    note = f"{no_test}, so {train_split} is cross-validated in {FOLDS} folds, with groups kept whole."
    return SplitPlan(train, None, None, [note])


def plan_few_shot(dataset: Dataset, usable: Mapping[str, np.ndarray], train_split: str) -> SplitPlan:
    """As `plan_splits`, for draws that choose their settings among their own rows."""
    plan = plan_splits(dataset, (), usable, train_split)
    if plan.test is None:
        return plan
    notes = [] if plan.test[0] == "test" else [f"{_why_missing(dataset, 'test')}, so val is scored as the test."]
    return SplitPlan(plan.train, None, plan.test, notes)


def copies_note(copied: np.ndarray) -> str:
    remedy = "they neither choose nor rank" if enough_without(copied) else "a fifth of train is held out to choose on"
    return f"{copied.sum():,} of {len(copied):,} val rows are copies of train rows, so {remedy}."


@dataclass(frozen=True)
class Folds:
    """The folds of some train rows, and the rows that stand in for val."""

    dataset: Dataset
    columns: Sequence[str]  # the cells that the classifier sees
    train: Rows
    seed: int
    target: Target = CLASSES
    count: int = FOLDS

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's fold."""
        split, positions = self.train
        return assign_folds(self.dataset, split, self.seed, self.target, self.count)[positions]

    @cached_property
    def groups(self) -> np.ndarray:
        """Each row's group, which a fold keeps whole."""
        split, positions = self.train
        return fold_groups(self.dataset, split)[positions]

    def held_out(
        self, labels: np.ndarray | None = None, among: np.ndarray | slice = slice(None), after: int = -1
    ) -> np.ndarray:
        """Which rows stand in for val: those of the next fold that has any to spare.

        A class that stands only there is not spared, and copies of the rows that fit stay with those.
        `labels` replace the table's.
        """
        split, positions = self.train
        labels = self.dataset.rows(split).labels[positions] if labels is None else labels
        held = _spare_fold(self.target.strata(labels[among]), self._fifths[among], after)
        contents = self._contents[among]
        copied = stands_in(contents[held], contents[~held])
        if enough_without(copied):
            held[held] = ~copied
        return held

    @cached_property
    def _fifths(self) -> np.ndarray:
        """However many folds are scored, a fifth of train stands in for val."""
        return self.numbers if self.count == FOLDS else replace(self, count=FOLDS).numbers

    @cached_property
    def _contents(self) -> np.ndarray:
        split, positions = self.train
        return row_contents(self.dataset, split, self.columns)[positions]


def assign_folds(dataset: Dataset, split: str, seed: int, target: Target = CLASSES, count: int = FOLDS) -> np.ndarray:
    """A fold for each row of a split: stratified, with groups kept whole. It is the same for every setup."""
    rows = dataset.rows(split)
    groups = fold_groups(dataset, split)
    strata = target.strata(rows.labels)
    # Each group is known by its first id, so that the order of the table doesn't matter.
    by_id = np.argsort(as_objects(rows.ids), kind="stable")
    _, firsts, sizes = np.unique(groups[by_id], return_index=True, return_counts=True)
    shuffled = np.random.default_rng(seed).permutation(len(by_id))[firsts]
    folds = np.empty(len(sizes), np.int64)
    folds[np.lexsort((shuffled, -sizes, strata[by_id[firsts]]))] = np.arange(len(sizes)) % count
    return folds[groups]


def _spare_fold(strata: np.ndarray, folds: np.ndarray, after: int) -> np.ndarray:
    for step in range(1, FOLDS + 1):
        held = folds == (after + step) % FOLDS
        held &= np.isin(strata, strata[~held])
        if held.any():
            return held
    raise InputError("Train has too few rows or groups to hold any out. Add rows, or a val and a test split.")


def _why_missing(dataset: Dataset, split: str, where: Sequence[str] = ()) -> str:
    if split not in dataset.splits:
        return f"There is no {split} split"
    if not any(dataset.label_counts(split)):
        return f"The {split} rows have no labels"
    if not dataset.matches(where, split).any():
        return f"No {split} row has {' and '.join(where)}"
    return f"No labelled {split} row has vectors"
