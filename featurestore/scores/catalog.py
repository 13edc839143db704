"""Every score, by name. One that is listed here can choose on val, rank, be tested and show in tables."""

import numpy as np

from featurestore.errors import InputError, suggest
from featurestore.scores.answers import Answers
from featurestore.scores.f1 import MacroF1, macro_f1
from featurestore.scores.score import Mean, MeanScore, Score
from featurestore.scores.targets import Target

MACRO_F1 = MacroF1(
    name="macro_f1",
    title="macro-F1",
    measure=lambda answers: macro_f1(answers.truth, answers.predicted),
    chance=lambda shares: 1 / len(shares),
)
ACCURACY = MeanScore(
    name="accuracy",
    title="accuracy",
    measure=Mean(lambda answers: answers.truth == answers.predicted),
    chance=lambda shares: float(np.square(shares).sum()),
)

SCORES: dict[str, Score] = {score.name: score for score in (MACRO_F1, ACCURACY)}


def scores_for(target: Target) -> dict[str, Score]:
    return {name: score for name, score in SCORES.items() if target.task in score.tasks}


def resolve_score(name: str | None, target: Target) -> Score:
    """The score of a name, or with none the target's default."""
    known = scores_for(target)
    name = target.default_score if name is None else name
    if name not in known:
        raise InputError(f"Unknown score {name!r}. {suggest(str(name), known)}")
    return known[name]


def measure_all(answers: Answers, target: Target) -> dict[str, float]:
    """Every score that fits the target and these answers."""
    return {name: score(answers) for name, score in scores_for(target).items() if score.can_measure(answers)}
