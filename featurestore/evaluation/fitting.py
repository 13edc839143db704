"""One fit by the protocol: class numbers, scaling and the held-out rows, around any classifier."""

from dataclasses import dataclass, replace

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.classifier import Classifier, Fitted, LabelledVectors, Problem, Settings
from featurestore.scores.metrics import distinct, log_losses
from featurestore.util.joins import positions_of
from featurestore.util.matrices import Scaler, subset


@dataclass(frozen=True)
class Labelled:
    vectors: np.ndarray
    labels: np.ndarray

    def where(self, chosen: np.ndarray) -> "Labelled":
        return Labelled(subset(self.vectors, np.flatnonzero(chosen)), self.labels[chosen])


@dataclass(frozen=True)
class Model:
    classes: np.ndarray
    scaler: Scaler | None
    fitted: Fitted
    n_train: int
    n_val: int
    val_predicted: np.ndarray | None  # by the fit that val chose; None if nothing was chosen
    val_losses: np.ndarray | None

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        return self.fitted.probabilities(self.scaler(vectors) if self.scaler else vectors)


@dataclass(frozen=True)
class Learner:
    classifier: Classifier
    standardize: bool
    widths: tuple[int, ...]

    def fit(self, train: Labelled, val: Labelled | np.ndarray, seed: int, settings: Settings | None = None) -> Model:
        """`val` is a split, or marks the train rows to hold out. With `settings`, nothing is chosen."""
        if isinstance(val, Labelled):
            return self._fit(train, val, seed, settings)
        held = train.where(val)
        chosen = self._fit(train.where(~val), held, seed, settings)
        if self.classifier.stops_on_val:
            return chosen
        final = self._fit(train, held, seed, chosen.fitted.settings)
        scores = {"val_macro_f1": chosen.fitted.val_macro_f1, "candidates": chosen.fitted.candidates}
        fitted = replace(final.fitted, **scores)  # type: ignore[arg-type]
        return replace(final, fitted=fitted, val_predicted=chosen.val_predicted, val_losses=chosen.val_losses)

    def _fit(self, train: Labelled, val: Labelled, seed: int, settings: Settings | None) -> Model:
        classes = distinct(train.labels)
        codes = positions_of(train.labels, classes)
        if len(classes) < 2:
            raise InputError(
                f"Every train row is labelled {str(classes[0])!r}. A classifier needs two classes or more."
            )
        val_codes = positions_of(val.labels, classes)
        unknown = val_codes < 0
        if unknown.all():
            raise InputError(
                "Train and val have no label in common. Spell the labels alike, and add the dataset again."
            )
        val_codes[unknown] = len(classes) + positions_of(val.labels[unknown], distinct(val.labels[unknown]))
        scaler = Scaler.fit(train.vectors) if self.standardize else None
        scale = scaler or (lambda vectors: vectors)
        task = Problem(
            LabelledVectors(scale(train.vectors), codes),
            LabelledVectors(scale(val.vectors), val_codes),
            self.widths,
            len(classes),
            seed,
        )
        fitted = self.classifier.fit(task) if settings is None else self.classifier.refit(task, settings)
        shares = fitted.val_probabilities
        predicted = None if shares is None else classes[shares.argmax(axis=1)]
        losses = None if shares is None else log_losses(val_codes, shares)
        return Model(classes, scaler, fitted, len(train.labels), len(val.labels), predicted, losses)
