"""What stacking needs to know of each task. Truth is a float32 matrix: one-hot, 0/1 by label, or one column."""

import numpy as np
from scipy.special import expit

PSEUDO_COUNT = 0.5  # keeps the logit of a class that a fold lacks finite


def losses_and_slopes(task: str, logits: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's negative log-likelihood, and its derivative by the logits."""
    if task == "regression":
        errors = logits - truth
        return 0.5 * np.square(errors[:, 0]), errors
    if task == "multilabel":
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return (softplus - logits * truth).sum(axis=1), expit(logits) - truth
    shifted = logits - logits.max(axis=1, keepdims=True)
    shares = np.exp(np.maximum(shifted, -50))
    totals = shares.sum(axis=1, keepdims=True)
    shares /= totals
    shares -= truth
    return np.log(totals[:, 0]) - np.einsum("ij,ij->i", shifted, truth), shares


def base_rates(truth: np.ndarray) -> np.ndarray:
    """The smoothed share of the rows that have each class or label."""
    return ((truth.sum(axis=0, dtype=np.float64) + PSEUDO_COUNT) / (len(truth) + 2 * PSEUDO_COUNT)).astype(np.float32)


def blind_logits(task: str, truth: np.ndarray) -> np.ndarray:
    """The best logits for one who can't see the row."""
    if task == "regression":
        return truth.mean(axis=0)
    rates = base_rates(truth)
    return np.log(rates / (1 - rates) if task == "multilabel" else rates)


def curvatures(task: str, truth: np.ndarray) -> np.ndarray:
    """The loss's second derivative by each of the blind logits."""
    if task == "regression":
        return np.ones(1, np.float32)
    rates = base_rates(truth)
    return rates * (1 - rates)


def least_squares_targets(task: str, truth: np.ndarray) -> np.ndarray:
    """What ridge is fitted to. Labels are scaled alike, so that one weight suits the rare and the common."""
    return truth / (2 * np.sqrt(curvatures(task, truth))) if task == "multilabel" else truth
