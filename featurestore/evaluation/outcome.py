"""What a method's fits gave: one fit, or one for each fold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.evaluation.fitting import Labelled, Model, Validation
from featurestore.evaluation.runs.arrays import ValAnswers
from featurestore.evaluation.setups import Joined
from featurestore.probes.classifier import Settings
from featurestore.scores.targets import Outputs
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects


@dataclass(frozen=True)
class Fit:
    """A model, and the positions of its rows."""

    model: Model
    train_rows: np.ndarray  # in train, with those that were held out
    val_rows: np.ndarray  # in val, or in train if they were held out


class Outcome:
    """What one fit, or one per fold, gave. It keeps the last model alone, since a model may hold all its rows."""

    last: Fit

    def __init__(self, rows: int, classes: np.ndarray) -> None:
        self.classes = classes
        self.predicted = np.empty(rows, object)
        self.probabilities = np.zeros((rows, len(classes))) if len(classes) else None
        self.settings: list[Settings] = []
        self.warnings: list[str] = []
        self.sides: list[tuple[np.ndarray, np.ndarray]] = []  # of each fit: its train rows, and those that it scored
        self.val_rows: list[np.ndarray] = []
        self.validations: list[Validation] = []

    def add(self, fit: Fit, rows: np.ndarray, scored: Labelled) -> None:
        model = fit.model
        outputs = model.outputs(scored.vectors, scored.cells)
        self.predicted[rows] = outputs.predicted
        if self.probabilities is not None:
            self.probabilities[rows] = self._in_columns(outputs)
        if model.validation:
            self.val_rows.append(fit.val_rows)
            self.validations.append(model.validation)
        self.settings.append(model.fitted.settings)
        self.warnings += model.fitted.warnings
        self.sides.append((fit.train_rows, rows))
        self.last = fit

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.predicted, self.probabilities, self.classes)

    def val_answers(self, source: Joined) -> ValAnswers:
        """The answers on val. A row that stood in for val in two folds counts once."""
        rows, firsts = np.unique(np.concatenate(self.val_rows), return_index=True)
        predicted = np.concatenate([each.outputs.predicted for each in self.validations])
        losses = np.concatenate([each.losses for each in self.validations])
        probabilities = None
        if self.probabilities is not None:
            columns = [self._in_columns(each.outputs) for each in self.validations]
            probabilities = np.concatenate(columns, dtype=np.float32)[firsts]
        return ValAnswers(source.ids[rows], source.labels[rows], predicted[firsts], losses[firsts], probabilities)

    def _in_columns(self, outputs: Outputs) -> np.ndarray:
        """One fit's probabilities, with a column for every class. A fold's train rows may miss some."""
        probabilities = np.zeros((len(outputs.predicted), len(self.classes)))
        probabilities[:, positions_of(as_objects(outputs.classes), self.classes)] = outputs.probabilities
        return probabilities


def in_common(scores: Sequence[dict[str, float]]) -> dict[str, list[float]]:
    """The scores that every fit has, with their value in each."""
    names = [name for name in scores[0] if all(name in each for each in scores)] if scores else []
    return {name: [each[name] for each in scores] for name in names}
