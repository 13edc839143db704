"""A setup's rows in the roles of train, val and test."""

from dataclasses import dataclass

import numpy as np

from featurestore.errors import InputError
from featurestore.evaluation.folds import Folds, Rows, plan_splits
from featurestore.evaluation.setups import Joined, Setup
from featurestore.scores.targets import Target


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


def setup_rows(setup: Setup, target: Target, seed: int) -> SetupRows:
    """Plan the splits over the labelled rows that have all of a setup's features."""
    dataset = setup.dataset
    if not any(map(dataset.labelled, dataset.splits)):
        raise InputError(f"The dataset {dataset.name!r} has no labels. Add it again with --label COLUMN.")
    train = dataset.splits[0] if len(dataset.splits) == 1 else "train"
    joined = {split: setup.join(split) for split in (train, "val", "test") if split in setup.splits}
    usable = {split: rows.positions for split, rows in joined.items() if len(rows)}
    if train not in usable:
        fix = "Run `fstore materialize --split train`"
        if train in joined or train not in dataset.splits:
            fix = "Add the dataset with a labelled train split, as in train=FILE test=FILE"
        raise InputError(f"{setup.name} has no labelled train rows with vectors. {fix}.")
    plan = plan_splits(dataset, setup.columns, usable, train)

    def with_vectors(rows: Rows | None) -> Joined | None:
        if rows is None:
            return None
        split, positions = rows
        whole = joined[split]
        return whole if len(whole) == len(positions) else whole.where(np.isin(whole.positions, positions))

    folds = Folds(dataset, setup.columns, plan.train, seed, target)
    return SetupRows(joined[train], with_vectors(plan.val), with_vectors(plan.test), folds, plan.protocol, plan.notes)
