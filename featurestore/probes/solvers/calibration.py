"""Turning scores that only rank into probabilities, by a fit on val that keeps their order."""

import numpy as np
from scipy import optimize

from featurestore.probes.classifier import Problem
from featurestore.probes.layers import Weights, linear_scores
from featurestore.scores.targets.platt import platt_scaling

MOST_CELLS = 2**20  # more rows would not move one temperature
SHARPNESS = (-6.0, 6.0)  # limits of the logarithm of a scale, for scores of deviation 1


def calibrate(problem: Problem, weights: Weights) -> Weights:
    """The scale and shift that make a logit of each output of a linear layer. Numbers need none."""
    if problem.target.task == "regression":
        return {}
    if problem.calibration:
        return _recentred(problem, weights, problem.calibration)
    scores = linear_scores(weights, problem.val.vectors)
    if problem.target.task == "multilabel":
        scale, shift = platt_scaling(scores, problem.val.labels[:, : problem.classes])
        return {"scale": scale, "shift": shift, "centre": _centre(problem, weights)}
    return {
        "scale": np.full(problem.classes, softmax_scale(scores, problem.val.labels)),
        "shift": np.zeros(problem.classes),
    }


def _recentred(problem: Problem, weights: Weights, earlier: Weights) -> Weights:
    """An earlier fit's calibration, for a fit on more rows.

    A label's scores follow its share of train. Under a strong penalty, a change in that outweighs all their spread.
    """
    if "centre" not in earlier:
        return earlier
    centre = _centre(problem, weights)
    shift = earlier["shift"] + earlier["scale"] * (earlier["centre"] - centre)
    return {"scale": earlier["scale"], "shift": shift, "centre": centre}


def _centre(problem: Problem, weights: Weights) -> np.ndarray:
    """The mean of each output on train."""
    return weights["weight"] @ problem.train.vectors.mean(axis=0, dtype=np.float64) + weights["bias"]


def softmax_scale(scores: np.ndarray, truth: np.ndarray) -> float:
    """The factor that gives the scores' softmax the least log-loss. Class numbers that have no column are skipped."""
    known = np.flatnonzero(truth < scores.shape[1])
    known = known[:: 1 + len(known) * scores.shape[1] // MOST_CELLS]
    scores = scores[known] - scores[known].max(axis=1, keepdims=True)
    deviation = scores.std() or 1.0
    # As in Platt's method, one row's worth of doubt keeps a val with no mistakes from giving certainty.
    doubt = 1 / (len(known) + 2)
    expected = (1 - doubt) * scores[np.arange(len(known)), truth[known]].mean() + doubt * scores.mean()

    def loss(logarithm: float) -> float:
        scale = np.exp(logarithm) / deviation
        return float(np.log(np.exp(scale * scores).sum(axis=1)).mean() - scale * expected)

    found = optimize.minimize_scalar(loss, bounds=SHARPNESS, method="bounded", options={"xatol": 1e-2})
    return float(np.exp(found.x) / deviation)
