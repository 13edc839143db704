"""Which of many blocks deserve the costlier learners, or more rows."""

from collections.abc import Sequence

import numpy as np

from featurestore.probes.stacking.learners import Trial
from featurestore.probes.stacking.losses import least_squares_targets
from featurestore.probes.stacking.problem import LabelledRows

AS_GOOD = 0.03  # of the error that has been explained: gains that differ by less count as equal


def shortlist(trials: Sequence[Trial], rows: LabelledRows, most: int) -> list[tuple[Trial, float]]:
    """Pick trials one by one, each the best complement to those before it, by least squares on held-out scores.

    Each comes with its gain, as a share of all that the picks so far explain. When none adds anything, the best of
    the rest follow, with no gain.
    """
    targets = least_squares_targets(rows.task, rows.truth)
    scores = np.stack([trial.scores.ravel() for trial in trials])
    products = (scores @ scores.T).astype(np.float64)
    moments = (scores @ (targets - targets.mean(axis=0)).ravel()).astype(np.float64)
    sizes = products.diagonal().copy()
    costs = np.array([trial.candidate.cost for trial in trials])
    alone = _gains(products, moments, sizes)
    picked: dict[int, float] = {}
    explained = 0.0
    while len(picked) < most and (gains := _gains(products, moments, sizes)).any():
        margin = min(AS_GOOD * (explained + gains.max()), gains.max() / 2)
        as_good = np.flatnonzero(gains >= gains.max() - margin)
        place = int(as_good[np.lexsort((-gains[as_good], costs[as_good]))[0]])
        explained += gains[place]
        picked[place] = float(gains[place] / explained)
        # Take what it explains out of the targets and of the other scores.
        shares = products[place] / products[place, place]
        moments = moments - shares * moments[place]
        products = products - np.outer(shares, products[place])
    for place in np.argsort(-alone, kind="stable").tolist():
        picked.setdefault(place, 0.0)
    return [(trials[place], gain) for place, gain in picked.items()][:most]


def _gains(products: np.ndarray, moments: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The fall in squared error from adding each trial with a positive weight."""
    left = products.diagonal()
    useful = (left > 1e-4 * sizes) & (moments > 0)
    return np.divide(np.square(moments), left, out=np.zeros_like(moments), where=useful)
