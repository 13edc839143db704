"""The sigmoid, and fitting one to each label's scores. It is NumPy alone, since predicting imports it."""

import numpy as np

PRIOR_SLOPE = 1.0  # per deviation, for a label that the rows say little about
LEAST_SLOPE = 0.01
NEWTON_STEPS = 30
LEAST_SHARE = 1e-7  # keeps the logit of a unanimous vote finite


def sigmoid(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(-np.abs(logits))
    return np.where(logits > 0, 1, odds) / (1 + odds)


def logit(probabilities: np.ndarray) -> np.ndarray:
    shares = probabilities.astype(np.float64).clip(LEAST_SHARE, 1 - LEAST_SHARE)
    return np.log(shares / (1 - shares))


def platt_scaling(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the positive scale and the shift whose sigmoid has the least log-loss (Platt, 1999)."""
    mean = scores.mean(axis=0)
    deviation = scores.std(axis=0)
    deviation[deviation < 1e-12] = 1
    standard = ((scores - mean) / deviation).astype(np.float32)
    positives = truth.sum(axis=0)
    soft = np.where(truth, (positives + 1) / (positives + 2), 1 / (len(truth) - positives + 2)).astype(np.float32)
    slope = np.zeros(len(mean))
    shift = logit(soft.mean(axis=0, dtype=np.float64))
    for _ in range(NEWTON_STEPS):
        given = sigmoid(standard * slope.astype(np.float32) + shift.astype(np.float32))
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
    scale = slope.clip(min=LEAST_SLOPE) / deviation
    return scale, shift - scale * mean
