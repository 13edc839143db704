"""Which rows fit, which choose and which score, whatever splits a setup has."""

from dataclasses import dataclass

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.groups import FOLDS, families_of
from featurestore.evaluation.leaks import copies, enough_without
from featurestore.evaluation.setups import Joined, Setup
from featurestore.scores.metrics import encode, strings


@dataclass(frozen=True)
class Plan:
    train: Joined
    val: Joined | None  # without it, a fifth of train is held out
    test: Joined | None  # without it, train is cross-validated
    notes: list[str]

    @property
    def protocol(self) -> str:
        return "cross-validation" if self.test is None else "holdout" if self.val is None else "splits"

    @property
    def parts(self) -> list[Joined]:
        return [part for part in (self.train, self.val, self.test) if part is not None]


def make_plan(setup: Setup) -> Plan:
    if not setup.dataset.classes:
        raise InputError(f"The dataset {setup.dataset.name!r} has no labels. Add it again with --label COLUMN.")
    only = setup.dataset.splits[0] if len(setup.dataset.splits) == 1 else "train"
    joined = {split: setup.join(split) for split in (only, "val", "test") if split in setup.splits}
    usable = {split: rows for split, rows in joined.items() if len(rows)}
    if only not in usable:
        fix = "Run `fstore materialize --split train`"
        if only in joined or only not in setup.dataset.splits:
            fix = "Add the dataset with a labelled train split, as in train=FILE test=FILE"
        raise InputError(f"{setup.name} has no labelled train rows with vectors. {fix}.")
    train, val, test = usable.pop(only), usable.get("val"), usable.get("test")
    if val is not None and test is not None:
        return _without_copies(setup, train, val, test)
    if test is not None:
        return Plan(train, None, test, [f"{_lack(setup, 'val')}, so a fifth of train is held out to choose on."])
    if val is not None:
        note = f"{_lack(setup, 'test')}, so val is scored as the test, and a fifth of train is held out to choose on."
        return Plan(train, None, val, [note])
    note = f"{_lack(setup, 'test')}, so {only} is cross-validated in {FOLDS} folds, with groups kept whole."
    return Plan(train, None, None, [note])


def _without_copies(setup: Setup, train: Joined, val: Joined, test: Joined) -> Plan:
    """A val row that shows what a train row shows would reward remembering."""
    copied = copies(setup.dataset, setup.columns, (train.split, train.positions), (val.split, val.positions))
    if not copied.any():
        return Plan(train, val, test, [])
    if enough_without(copied):
        return Plan(train, val.where(~copied), test, [copies_note(copied)])
    return Plan(train, None, test, [copies_note(copied)])


def copies_note(copied: np.ndarray) -> str:
    remedy = "they neither choose nor rank" if enough_without(copied) else "a fifth of train is held out to choose on"
    return f"{copied.sum():,} of {len(copied):,} val rows are copies of train rows, so {remedy}."


def assign_folds(dataset: Dataset, split: str, seed: int) -> np.ndarray:
    """A fold for each row of a split: stratified, with related rows together. It is the same for every setup."""
    rows = dataset.rows(split)
    families = families_of(dataset, split)
    _, (labels,) = encode(rows.labels)
    labels[rows.labels == ""] = -1  # unlabelled rows are dealt first
    # Each family is known by its first id, so that the order of the table doesn't matter.
    by_id = np.argsort(strings(rows.ids), kind="stable")
    _, firsts, sizes = np.unique(families[by_id], return_index=True, return_counts=True)
    lots = np.random.default_rng(seed).permutation(len(by_id))[firsts]
    folds = np.empty(len(sizes), np.int64)
    folds[np.lexsort((lots, -sizes, labels[by_id[firsts]]))] = np.arange(len(sizes)) % FOLDS
    return folds[families]


def held_out(labels: np.ndarray, folds: np.ndarray, after: int = -1) -> np.ndarray:
    """The rows of the next fold that has any to spare. A class that stands there alone is not spared."""
    _, (codes,) = encode(labels)
    for step in range(1, FOLDS + 1):
        held = folds == (after + step) % FOLDS
        held &= np.isin(codes, codes[~held])
        if held.any():
            return held
    raise InputError("Train has too few rows or groups to hold any out. Add rows, or a val and a test split.")


def _lack(setup: Setup, split: str) -> str:
    if split not in setup.dataset.splits:
        return f"There is no {split} split"
    if not any(setup.dataset.label_counts(split)):
        return f"The {split} rows have no labels"
    return f"No labelled {split} row has vectors"
