"""What the protocol asks of a classifier. It never shows one a test label."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from featurestore.probes.layers import Predictor, Weights
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import MACRO_F1
from featurestore.scores.score import Score
from featurestore.scores.targets import CLASSES, Target
from featurestore.scores.targets.thresholds import POOLING_SCORES, thresholds_by_share

Settings = dict[str, Any]

FEW_POSITIVES = 10  # val rows of a label


@dataclass(frozen=True)
class LabelledVectors:
    vectors: np.ndarray
    labels: np.ndarray  # the truth, as `Target.encode` gives it


@dataclass(frozen=True)
class Problem:
    """What a classifier is fitted on, and what val chooses by."""

    train: LabelledVectors
    val: LabelledVectors
    widths: tuple[int, ...]  # of the features that are joined in a vector
    classes: int  # the columns to give: 1 for regression
    seed: int = 0
    target: Target = CLASSES
    score: Score = MACRO_F1
    calibration: Weights | None = None  # that of an earlier fit, since these val rows stand in train too

    def thresholds(self, probabilities: np.ndarray) -> np.ndarray | None:
        """The thresholds that val chooses, if the target has any."""
        # Shares of a vote, which are often 0, have no logits.
        if self.has_few_positives and self.score.name not in POOLING_SCORES and probabilities.all():
            return thresholds_by_share(self.train.labels.mean(axis=0), probabilities)
        return self.target.thresholds(self.val.labels, probabilities, self.score.name)

    @property
    def has_few_positives(self) -> bool:
        """Whether most labels of a set have too few val rows for their F1 to be more than luck."""
        return self.target.has_thresholds and bool(np.median(self.val.labels.sum(axis=0)) < FEW_POSITIVES)

    @property
    def chooses_by_loss(self) -> bool:
        return self.has_few_positives and not self.score.needs_probabilities

    def val_answers(self, probabilities: np.ndarray) -> Answers:
        return self.target.val_answers(self.val.labels, probabilities, self.thresholds(probabilities))


@dataclass(frozen=True)
class Fitted:
    """A fitted classifier, and how it was chosen."""

    probabilities: Predictor
    settings: Settings
    weights: Weights = field(default_factory=dict)
    val_score: float = 0.0
    candidates: list[dict[str, Any]] = field(default_factory=list)  # each setting that was tried, with its val score
    curves: dict[str, list[float]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    val_probabilities: np.ndarray | None = None  # given by `fit`
    calibration: Weights | None = None  # what val fitted besides the settings; it stands among the weights too


class Classifier(Protocol):
    name: str
    kind: str  # of its runs
    options: Settings  # all that decides the result besides the problem, as JSON
    stops_on_val: bool  # if so, it can't be fitted again with the val rows among its train rows

    def fit(self, problem: Problem) -> Fitted:
        """Fit on train, choosing the settings on val."""

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        """Fit on train with settings that were chosen before."""


def best_on_val(tried: Iterable[Fitted], problem: Problem, stop_early: bool = False) -> Fitted:
    """The fit with the best val score, and among equals the lowest loss. Only that one is kept in memory.

    Where `problem.chooses_by_loss`, the loss alone decides.
    With `stop_early`, the fits are ever less smooth, and they end when one is below the best and its loss has risen.
    """
    best = None
    best_standing = (-np.inf, -np.inf)
    candidates: list[dict[str, Any]] = []
    for fitted in tried:
        probabilities = fitted.val_probabilities
        if probabilities is None:
            probabilities = fitted.probabilities(problem.val.vectors)
        value = problem.score(problem.val_answers(probabilities))
        loss = float(problem.target.losses(problem.val.labels, probabilities).mean())
        candidates.append({"settings": fitted.settings, f"val_{problem.score.name}": value, "val_loss": loss})
        standing = (-loss if problem.chooses_by_loss else problem.score.merit(value), -loss)
        if best is None or standing > best_standing:
            best_standing = standing
            best = replace(fitted, val_score=value, val_probabilities=probabilities)
        elif stop_early and standing[0] < best_standing[0] and loss > candidates[-2]["val_loss"]:
            break
    assert best is not None
    return replace(best, candidates=candidates)
