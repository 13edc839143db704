"""What guessing scores, given the truth. A guess draws labels by their shares, which are also its probabilities."""

import numpy as np

from featurestore.scores.metrics import LEAST_PROBABILITY


def label_shares(truth: np.ndarray) -> np.ndarray:
    """The share of rows that has each class or label, of those that occur."""
    shares = truth.mean(axis=0) if truth.ndim == 2 else np.bincount(truth) / len(truth)
    return shares[shares > 0]


def mean_share(truth: np.ndarray) -> float:
    """Guessing's macro-F1, and its mean average precision."""
    shares = label_shares(truth)
    return float(shares.mean()) if len(shares) else np.nan


def micro_f1(truth: np.ndarray) -> float:
    shares = label_shares(truth)
    return float(shares @ shares / shares.sum()) if len(shares) else np.nan


def accuracy(truth: np.ndarray) -> float:
    if truth.ndim == 1:
        return float(np.square(label_shares(truth)).sum())
    shares = truth.mean(axis=0)
    return float(np.where(truth, shares, 1 - shares).prod(axis=1).mean())


def log_loss(truth: np.ndarray) -> float:
    """The entropy of the classes, or the mean entropy of the labels."""
    if truth.ndim == 1:
        return _entropy(label_shares(truth))
    shares = truth.mean(axis=0)
    return (_entropy(shares) + _entropy(1 - shares)) / len(shares)


def _entropy(shares: np.ndarray) -> float:
    return float(abs(shares @ np.log(shares.clip(min=LEAST_PROBABILITY))))
