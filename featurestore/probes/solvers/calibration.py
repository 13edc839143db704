"""Turning scores that only rank into probabilities, by a fit on val. The order of the scores is kept."""

import numpy as np
from scipy import optimize, special

MOST_CELLS = 2**20  # more rows would not move one temperature
SHARPNESS = (-6.0, 6.0)  # limits of the logarithm of a scale, for scores of deviation 1
PRIOR_SLOPE = 1.0  # per deviation, for a label that val says little about
NEWTON_STEPS = 30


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


def platt_scaling(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the positive scale and the shift whose sigmoid has the least log-loss (Platt, 1999)."""
    mean = scores.mean(axis=0)
    deviation = scores.std(axis=0)
    deviation[deviation < 1e-12] = 1
    standard = ((scores - mean) / deviation).astype(np.float32)
    positives = truth.sum(axis=0)
    soft = np.where(truth, (positives + 1) / (positives + 2), 1 / (len(truth) - positives + 2)).astype(np.float32)
    slope = np.full(len(mean), 0.0)
    shift = special.logit(soft.mean(axis=0, dtype=np.float64))
    for _ in range(NEWTON_STEPS):
        given = special.expit(standard * slope.astype(np.float32) + shift.astype(np.float32))
        errors = given - soft
        variances = given * (1 - given)
        moments = variances * standard
        gradient = np.stack([(errors * standard).sum(axis=0) + slope - PRIOR_SLOPE, errors.sum(axis=0)], axis=1)
        mixed = moments.sum(axis=0)
        hessian = np.array([[(moments * standard).sum(axis=0) + 1, mixed], [mixed, variances.sum(axis=0) + 1e-3]])
        step = np.linalg.solve(hessian.T, gradient[:, :, None])[:, :, 0]
        size = np.abs(step).max(axis=1)
        step /= np.maximum(size, 1)[:, None]  # far from the minimum, a whole step overshoots
        slope -= step[:, 0]
        shift -= step[:, 1]
        if size.max() < 1e-2:
            break
    scale = slope.clip(min=np.exp(SHARPNESS[0])) / deviation
    return scale, shift - scale * mean
