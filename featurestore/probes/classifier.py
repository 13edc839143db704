"""What the protocol asks of a classifier. It never shows one a test label."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from featurestore.scores.metrics import log_losses, macro_f1

Settings = dict[str, Any]
Weights = Mapping[str, np.ndarray]
Predictor = Callable[[np.ndarray], np.ndarray]  # joined vectors -> one probability per class


@dataclass(frozen=True)
class LabelledVectors:
    vectors: np.ndarray
    labels: np.ndarray  # class numbers; in val, a label that train lacks has a number past the last class


@dataclass(frozen=True)
class Problem:
    train: LabelledVectors
    val: LabelledVectors
    widths: tuple[int, ...]  # of the features that are joined in a vector
    classes: int
    seed: int = 0


@dataclass(frozen=True)
class Fitted:
    probabilities: Predictor
    settings: Settings
    weights: Weights = field(default_factory=dict)
    val_macro_f1: float = 0.0
    candidates: list[dict[str, Any]] = field(default_factory=list)  # each setting that was tried, with its val score
    curves: dict[str, list[float]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    val_probabilities: np.ndarray | None = None  # given by `fit`


class Classifier(Protocol):
    name: str
    options: Settings  # all that decides the result besides the task, as JSON
    stops_on_val: bool  # if so, it can't be fitted again with the val rows among its train rows

    def fit(self, task: Problem) -> Fitted:
        """Fit on train, choosing the settings on val."""

    def refit(self, task: Problem, settings: Settings) -> Fitted:
        """Fit on train with settings that were chosen before."""


def best_on_val(tried: Iterable[Fitted], val: LabelledVectors) -> Fitted:
    """The fit with the highest val macro-F1, and among equals the lowest log-loss. Only that one is kept in memory."""
    best = None
    best_standing = (-np.inf, -np.inf)
    candidates = []
    for fitted in tried:
        probabilities = fitted.val_probabilities
        if probabilities is None:
            probabilities = fitted.probabilities(val.vectors)
        score = macro_f1(val.labels, probabilities.argmax(axis=1))
        loss = float(log_losses(val.labels, probabilities).mean())
        candidates.append({"settings": fitted.settings, "val_macro_f1": score, "val_loss": loss})
        if (score, -loss) > best_standing:
            best_standing = (score, -loss)
            best = replace(fitted, val_macro_f1=score, val_probabilities=probabilities)
    assert best is not None
    return replace(best, candidates=candidates)
