"""Which of many blocks deserve the costlier learners, or more rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from featurestore.probes.stacking.learners import Trial
from featurestore.probes.stacking.losses import least_squares_targets
from featurestore.probes.stacking.problem import Candidate, LabelledRows

AS_GOOD = 0.03  # the fee of the costliest block, where no other is set

Fee = Callable[[Sequence[Candidate], Candidate], float]  # for adding a block to some others


class Pick(NamedTuple):
    """A trial, and its share of all that it and the picks before it explain. A filler has none."""

    trial: Trial
    gain: float


def shortlist(trials: Sequence[Trial], rows: LabelledRows, most: int, fee: Fee | None = None) -> list[Pick]:
    """Pick trials one by one, each the best complement to those before it, by least squares on held-out scores.

    A gain counts as a share of what would be explained with the greatest gain, less the block's fee. When none is worth
    its fee, those that are best alone fill the list.
    """
    targets = least_squares_targets(rows.task, rows.truth)
    scores = np.stack([trial.scores.ravel() for trial in trials])
    products = (scores @ scores.T).astype(np.float64)
    moments = (scores @ (targets - targets.mean(axis=0)).ravel()).astype(np.float64)
    # A prior of deviation 1 on the weights. Without it, scores that are mere rounding could be blown up to count.
    products[np.diag_indices(len(trials))] += float(targets.var(axis=0).mean()) or 1.0
    sizes = products.diagonal().copy()
    fee = fee or partial(_small_fee, max(trial.candidate.cost for trial in trials))
    alone = _gains(products, moments, sizes)
    picked: dict[int, float] = {}
    explained = 0.0
    while len(picked) < most and (gains := _gains(products, moments, sizes)).any():
        others = [trials[place].candidate for place in picked]
        worth = gains / (explained + gains.max()) - [fee(others, trial.candidate) for trial in trials]
        place = int(np.where(gains > 0, worth, -np.inf).argmax())
        if not gains[place] or worth[place] <= 0:
            break
        explained += gains[place]
        picked[place] = float(gains[place] / explained)
        # Take what it explains out of the targets and of the other scores.
        shares = products[place] / products[place, place]
        moments = moments - shares * moments[place]
        products = products - np.outer(shares, products[place])
    for place in np.argsort(-alone, kind="stable").tolist():
        picked.setdefault(place, 0.0)
    return [Pick(trials[place], gain) for place, gain in picked.items()][:most]


def _small_fee(costliest: float, others: Sequence[Candidate], candidate: Candidate) -> float:
    """Enough to prefer the cheaper of two blocks that are as good, such as an early layer."""
    paid = max((each.cost for each in others), default=0.0)
    return AS_GOOD * (candidate.cost - paid) / costliest if candidate.cost > paid else 0.0


def _gains(products: np.ndarray, moments: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The fall in squared error from adding each trial with a positive weight."""
    left = products.diagonal()
    useful = (left > 1e-4 * sizes) & (moments > 0)
    return np.divide(np.square(moments), left, out=np.zeros_like(moments), where=useful)
