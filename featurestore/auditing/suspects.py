"""Labels that may be wrong: those that a classifier which never saw the row finds most surprising."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from featurestore.auditing.linear_probe import linear_learner, read_sample
from featurestore.datasets.tasks import as_values
from featurestore.errors import InputError
from featurestore.evaluation.folds import assign_folds
from featurestore.evaluation.setups import Joined, Setup
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import TARGETS
from featurestore.util.progress import progress_bar

log = logging.getLogger(__name__)

COSTS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


@dataclass(frozen=True)
class Suspect:
    """A labelled row, as judged by a classifier that saw neither it nor its group.

    Attributes:
        id: The row's id.
        split: Its split.
        label: The label that it has: a name, a list of names or a number.
        suggested: The classifier's answer. Far down the ranking, it is the label itself.
        loss: How surprising the label is: its log-loss, or for a number its squared error.
        setup: What the classifier saw.
    """

    id: str
    split: str
    label: str | float | list[str] | None
    suggested: str | float | list[str] | None
    loss: float
    setup: str


class _Judge:
    """One setup's classifier over the labelled rows of every split, with its penalty chosen on the first fold."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.target = TARGETS[setup.dataset.task]
        self.rows = [rows for rows in map(setup.join, setup.splits) if len(rows)]
        self.folds = [assign_folds(setup.dataset, rows.split, 0, self.target)[rows.positions] for rows in self.rows]
        self.numbers = sorted({number for folds in self.folds for number in np.unique(folds).tolist()})
        if len(self.numbers) < 2:
            raise InputError(f"{setup.name} has too few labelled rows or groups to leave any out. Add more.")
        score = resolve_score("rmse" if self.target.task == "regression" else "log_loss", self.target)
        self.learner = linear_learner(setup, score, COSTS)
        rest, held = self._divided(self.numbers[0])
        model = self.learner.fit(read_sample(rest), read_sample(held), 0)
        self.settings = model.fitted.settings
        self.val_loss = model.fitted.val_score

    def suspects(self) -> Iterator[Suspect]:
        for number in self.numbers:
            rest, held = self._divided(number)
            train = read_sample(rest)
            model = self.learner.fit(train, train, 0, self.settings)
            for rows in held:
                outputs = model.outputs(rows.vectors(), rows.cells)
                [answers] = self.target.answers(rows.labels, outputs)
                given = answers.predicted[:, None] if answers.probabilities is None else answers.probabilities
                losses = self.target.losses(answers.truth, given).tolist()
                labels = as_values(self.target.task, rows.labels)
                suggested = as_values(self.target.task, outputs.predicted)
                for name, label, answer, loss in zip(rows.ids.tolist(), labels, suggested, losses, strict=True):
                    yield Suspect(name, rows.split, label, answer, loss, self.setup.name)

    def _divided(self, number: int) -> tuple[list[Joined], list[Joined]]:
        """The rows outside a fold, and those in it."""
        inside = [(rows, folds == number) for rows, folds in zip(self.rows, self.folds, strict=True)]
        rest = [rows.where(~held) for rows, held in inside if not held.all()]
        return rest, [rows.where(held) for rows, held in inside if held.any()]


def rank_labels(setups: Sequence[Setup]) -> list[Suspect]:
    """Every labelled row that a setup has, the likeliest mistake first. The best setup that has a row judges it."""
    judges = []
    with progress_bar("labels", len(setups), "setups") as bar:
        for setup in setups:
            judges.append(_Judge(setup))
            bar.update()
    judges.sort(key=lambda judge: judge.val_loss)
    found: dict[tuple[str, str], Suspect] = {}
    for judge in judges:
        if any((rows.split, name) not in found for rows in judge.rows for name in rows.ids.tolist()):
            log.info("Judging labels by %s.", judge.setup.name)
            for suspect in judge.suspects():
                found.setdefault((suspect.split, suspect.id), suspect)
    return sorted(found.values(), key=lambda suspect: -suspect.loss)


def with_pairs(setups: Sequence[Setup]) -> list[Setup]:
    """The single features, and for each model that has two columns of one space, those with their comparison."""
    found = list(setups)
    columns = [setup for setup in setups if len(setup.columns) == 1]
    for _, of_model in groupby(columns, key=lambda setup: setup.features[0].model):
        first, *others = of_model
        for second in others:
            with suppress(InputError):  # they are not of one space
                text = f"{first.name}~{second.name}+{first.name}+{second.name}"
                found.append(Setup(first.store, text, first.dataset))
    return found
