"""Every score, by name. One that is listed here can choose on val, rank, be tested and show in tables."""

import math

import numpy as np

from featurestore.errors import InputError, suggest
from featurestore.scores import chance, regression
from featurestore.scores.answers import Answers
from featurestore.scores.calibration import CalibrationError, calibration_error
from featurestore.scores.f1 import F1, macro_f1, micro_f1
from featurestore.scores.metrics import log_losses
from featurestore.scores.ranked_labels import OverLabels, RankingScore, auroc, average_precision
from featurestore.scores.score import Mean, MeanScore, Score, SumScore
from featurestore.scores.targets import Target

_LABELS = ("classes", "multilabel")
_SPREAD = "two different true values, and finite predictions"


def _log_losses(answers: Answers) -> np.ndarray:
    assert answers.probabilities is not None
    return log_losses(answers.truth, answers.probabilities)


MACRO_F1 = F1(
    name="macro_f1",
    title="macro-F1",
    tasks=_LABELS,
    measure=lambda answers: macro_f1(answers.truth, answers.predicted),
    chance=chance.mean_share,
    needs="a row with a label",
)
MICRO_F1 = F1(
    name="micro_f1",
    title="micro-F1",
    tasks=("multilabel",),
    measure=lambda answers: micro_f1(answers.truth, answers.predicted),
    micro=True,
    chance=chance.micro_f1,
    needs="a row with a label",
)
MEAN_AVERAGE_PRECISION = RankingScore(
    name="mean_average_precision",
    title="mean average precision",
    tasks=("multilabel",),
    measure=OverLabels(average_precision),
    needs_probabilities=True,
    chance=chance.mean_share,
    needs="a row with a label",
)
ACCURACY = MeanScore(
    name="accuracy",
    title="accuracy",
    tasks=_LABELS,
    measure=Mean(lambda answers: answers.right),
    chance=chance.accuracy,
)
AUROC = RankingScore(
    name="auroc",
    title="AUROC",
    tasks=_LABELS,
    measure=OverLabels(auroc),
    needs_probabilities=True,
    chance=lambda truth: 0.5,
    needs="rows with a label and rows without it",
)
LOG_LOSS = MeanScore(
    name="log_loss",
    title="log-loss",
    tasks=_LABELS,
    measure=Mean(_log_losses),
    limits=(0.0, math.inf),
    higher_is_better=False,
    needs_probabilities=True,
    continuous=True,
    chance=chance.log_loss,
)
CALIBRATION_ERROR = CalibrationError(
    name="calibration_error",
    title="calibration error",
    measure=calibration_error,
    higher_is_better=False,
    needs_probabilities=True,
    chance=lambda truth: 0.0,
)
SPEARMAN = regression.Spearman(
    name="spearman",
    title="Spearman",
    tasks=("regression",),
    measure=regression.spearman,
    limits=(-1.0, 1.0),
    continuous=True,
    tails=0.15,  # ranks bound what a row can do, though less so with many ties
    chance=lambda truth: 0.0,
    needs=_SPREAD,
)
PEARSON = regression.Pearson(
    name="pearson",
    title="Pearson",
    tasks=("regression",),
    measure=regression.pearson,
    limits=(-1.0, 1.0),
    continuous=True,
    tails=0.5,
    chance=lambda truth: 0.0,
    needs=_SPREAD,
)
RMSE = SumScore(
    name="rmse",
    title="RMSE",
    tasks=("regression",),
    measure=regression.rmse,
    limits=(0.0, math.inf),
    higher_is_better=False,
    continuous=True,
    chance=lambda truth: float(truth.std()),  # of always guessing the mean
    needs="finite predictions",
)
R2 = SumScore(
    name="r2",
    title="R²",
    tasks=("regression",),
    measure=regression.r2,
    limits=(-math.inf, 1.0),
    continuous=True,
    chance=lambda truth: 0.0,
    needs=_SPREAD,
)

_LISTED = (
    *(MACRO_F1, MICRO_F1, MEAN_AVERAGE_PRECISION, ACCURACY, AUROC, LOG_LOSS, CALIBRATION_ERROR),
    *(SPEARMAN, PEARSON, RMSE, R2),
)
SCORES: dict[str, Score] = {score.name: score for score in _LISTED}


def scores_for(target: Target) -> dict[str, Score]:
    """The scores that fit a target's task, in the order in which tables show them."""
    return {name: score for name, score in SCORES.items() if target.task in score.tasks}


def resolve_score(name: str | None, target: Target) -> Score:
    """The score of a name, or with none the target's default."""
    known = scores_for(target)
    name = target.default_score if name is None else name
    if name in known:
        return known[name]
    if name in SCORES:
        raise InputError(f"--score '{name}' doesn't fit the task {target.task!r}, which has {', '.join(known)}.")
    raise InputError(f"Unknown score {name!r}. {suggest(str(name), known)}")


def measure_all(answers: Answers, target: Target) -> dict[str, float]:
    """Every score that fits the target, but for those that are undefined for these answers."""
    return _defined({name: score(answers) for name, score in scores_for(target).items() if score.can_measure(answers)})


def chance_scores(truth: np.ndarray, target: Target) -> dict[str, float]:
    """What guessing scores on this truth: labels at random by their shares, or the mean of numbers."""
    return _defined({name: score.chance(truth) for name, score in scores_for(target).items() if score.chance})


def _defined(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}
