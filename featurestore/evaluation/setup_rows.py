"""A setup's rows in the roles of train, val and test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.folds import Folds, Rows, check_labelled, plan_few_shot, plan_splits, train_split_of
from featurestore.evaluation.questions.question import PLAIN, Question
from featurestore.evaluation.setups import Joined, Setup
from featurestore.scores.targets import Target
from featurestore.util.names import POOLED, parts_of


@dataclass(frozen=True)
class SetupRows:
    """A `SplitPlan`, with the vectors of its rows."""

    train: Joined
    val: Joined | None
    test: Joined | None
    folds: Folds
    protocol: str
    notes: list[str]

    @property
    def used(self) -> list[Joined]:
        return [rows for rows in (self.train, self.val, self.test) if rows is not None]


def setup_rows(setup: Setup, target: Target, seed: int, question: Question = PLAIN) -> SetupRows:
    """Plan the splits over the labelled rows that have all of a setup's features, and pass the question's filters."""
    dataset = setup.dataset
    check_labelled(dataset)
    train = train_split_of(dataset)
    splits = [split for split in dict.fromkeys((train, "val", "test")) if split in setup.splits]
    joined = {split: setup.join(split, where=question.where) for split in splits}
    usable = {split: rows.positions for split, rows in joined.items() if len(rows)}
    _check_filters(dataset, question, [train] if question.cv else [train, "test"])
    if train not in usable:
        fix = "Run `fstore materialize --split train`"
        if train in joined or train not in dataset.splits:
            fix = "Add the dataset with a labelled train split, as in train=FILE test=FILE"
        raise InputError(f"{setup.name} has no labelled train rows with vectors. {fix}.")
    if question.cv:
        pooled = train == "train" and "val" in usable
        rows = setup.join(POOLED, where=question.where) if pooled else joined[train]
        return _cross_validated(setup, rows, seed, target, question.cv)
    if question.shots:
        plan = plan_few_shot(dataset, usable, train)
    else:
        plan = plan_splits(dataset, setup.columns, usable, train, question.where)

    def with_vectors(rows: Rows | None) -> Joined | None:
        if rows is None:
            return None
        split, positions = rows
        whole = joined[split]
        return whole if len(whole) == len(positions) else whole.where(np.isin(whole.positions, positions))

    folds = Folds(dataset, setup.columns, plan.train, seed, target)
    return SetupRows(joined[train], with_vectors(plan.val), with_vectors(plan.test), folds, plan.protocol, plan.notes)


def _check_filters(dataset: Dataset, question: Question, splits: Sequence[str]) -> None:
    """Refuse a filter that empties a split, rather than quietly score another."""
    for split in splits if question.where else ():
        if split in dataset.splits and not dataset.matches(question.where, split).any():
            raise InputError(
                f"No {split} row has {' and '.join(question.where)}. A filter applies to every split: "
                "to score some of the test rows alone, use --by COLUMN."
            )


def _cross_validated(setup: Setup, rows: Joined, seed: int, target: Target, count: int) -> SetupRows:
    """Some rows in `count` folds. A test split is left alone, so that it can still judge whatever these choose."""
    folds = Folds(setup.dataset, setup.columns, (rows.split, rows.positions), seed, target, count)
    groups = len(np.unique(folds.groups))
    if groups < count:
        raise InputError(
            f"The {len(rows):,} {rows.split} rows form {groups:,} groups, too few for {count:,} folds. Lower --cv."
        )
    notes = []
    if rows.split != "test" and "test" in setup.dataset.splits:
        notes = [f"The {count} folds hold the rows of {' and '.join(parts_of(rows.split))}. Test is left untouched."]
    return SetupRows(rows, None, None, folds, "cross-validation", notes)
