"""The weights that combine the learners' held-out scores, and the blocks that are worth keeping.

They are fitted by the task's own log-likelihood, on scores for unseen groups, which calibrates the probabilities.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from featurestore.probes.solvers.whitened import one_scipy_thread
from featurestore.probes.stacking import losses
from featurestore.probes.stacking.learners import Trial
from featurestore.probes.stacking.problem import Candidate, LabelledRows

WEIGHT_PRIOR = 0.3  # the precision of a Gaussian prior on each weight
BIAS_PRIOR = 1.0
PATTERN_PRIOR = 0.5  # around the common weights, for rows that lack some block
FEWEST_PATTERN_ROWS = 30
LEAST_GAIN = 0.005  # the share of the loss that a block must save
LEAST_NATS = 2.0  # and the least in all, so that none stays just to make right answers surer
# The luckiest of n blocks of noise has a z² of about 2 log n, and twice that here: each two groups predict each other.
LUCK = 4
FEW_BLOCKS = 8  # up to so many, a block stays if Akaike's criterion would keep it
SOLVER = {"maxiter": 60, "ftol": 1e-5}


@dataclass(frozen=True, eq=False)
class Combination:
    """Trials with a weight above zero for each, a bias for each output, and the loss of each row."""

    trials: list[Trial]
    weights: np.ndarray
    bias: np.ndarray
    losses: np.ndarray

    @property
    def candidates(self) -> list[Candidate]:
        """Its blocks, the one that moves the answers most first."""
        spreads = self.spreads()
        return sorted(spreads, key=lambda candidate: -spreads[candidate])

    def spreads(self) -> dict[Candidate, float]:
        """The deviation of each block's part of the summed scores."""
        parts: dict[Candidate, np.ndarray] = {}
        for trial, weight in zip(self.trials, self.weights, strict=True):
            parts[trial.candidate] = parts.get(trial.candidate, 0) + weight * trial.scores
        return {candidate: float(part.std()) for candidate, part in parts.items()}


def combine(trials: Sequence[Trial], rows: LabelledRows, start: Combination | None = None) -> Combination:
    """Fit the weights. Trials that get none are left out, but one always stays."""
    known = dict(zip(start.trials, start.weights.tolist(), strict=True)) if start else {}
    first = np.array([known.get(trial, 0.0) for trial in trials])
    blind = losses.blind_logits(rows.task, rows.truth)
    scores = np.stack([trial.scores for trial in trials])
    prior = np.append(np.zeros(len(trials)), blind)
    point = np.append(first, start.bias if start else blind)
    weights, bias, row_losses = _solve(scores, rows, prior, WEIGHT_PRIOR, point)
    used = np.flatnonzero(weights).tolist() or [0]
    return Combination([trials[place] for place in used], weights[used], bias, row_losses)


def pruned(combination: Combination, rows: LabelledRows, usual: int, tried: int) -> Combination:
    """Drop each block whose gain is small, or no more than the luckiest of as many blocks of noise would show.

    Of all that were `tried`, some are `usual`. Those compete only with each other, and are the last to go.
    """
    least_nats = 0 if rows.task == "regression" else LEAST_NATS
    groups = np.unique(rows.groups, return_inverse=True)[1]
    spreads = combination.spreads()
    for candidate in sorted(spreads, key=lambda each: (not each.speculative, spreads[each])):
        rivals = tried if candidate.speculative else usual
        least_z = math.sqrt(2 + LUCK * math.log(max(1, rivals / FEW_BLOCKS)))
        others = [trial for trial in combination.trials if trial.candidate is not candidate]
        if len(others) in (0, len(combination.trials)):
            continue
        without = combine(others, rows, combination)
        gains = without.losses - combination.losses
        error = np.linalg.norm(np.bincount(groups, gains - gains.mean()))
        # At the fitted weight, the gain is half of what the weight's first step promises: hence the 2.
        if gains.sum() <= max(LEAST_GAIN * without.losses.sum(), least_nats) or 2 * gains.sum() <= least_z * error:
            combination = without
    return combination


def by_pattern(combination: Combination, rows: LabelledRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `weights`, `biases` and `patterns` of a `Stack`. Where one block is absent, the others may count more."""
    present = np.column_stack([rows.having(trial.candidate) for trial in combination.trials])
    patterns, counts = np.unique(present, axis=0, return_counts=True)
    patterns = patterns[(counts >= FEWEST_PATTERN_ROWS) & (counts < len(rows))]
    common = np.append(combination.weights, combination.bias)
    weights = [combination.weights]
    biases = [combination.bias]
    for pattern in patterns:
        chosen = (present == pattern).all(axis=1)
        scores = np.stack([trial.scores[chosen] for trial in combination.trials])
        weight, bias, _ = _solve(scores, rows.where(chosen), common, PATTERN_PRIOR, common)
        weights.append(weight)
        biases.append(bias)
    return np.array(weights), np.array(biases), patterns


def _solve(
    scores: np.ndarray, rows: LabelledRows, prior: np.ndarray, precision: float, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The likeliest weights of at least zero and bias, and each row's loss. `prior` and `start` hold both, joined."""
    count, _, outputs = scores.shape
    flat = scores.reshape(count, -1)
    precisions = np.append(np.full(count, precision), np.full(outputs, BIAS_PRIOR))
    curvature = losses.curvatures(rows.task, rows.truth)
    steps = 1 / np.sqrt(
        np.append(np.einsum("mrk,mrk->mk", scores, scores) @ curvature, len(rows) * curvature) + precisions
    )

    def evaluate(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        single = values.astype(np.float32)
        logits = (single[:count] @ flat).reshape(-1, outputs) + single[count:]
        return losses.losses_and_slopes(rows.task, logits, rows.truth)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = point * steps
        row_losses, slopes = evaluate(values)
        pull = precisions * (values - prior)
        gradient = np.append(flat @ slopes.ravel(), slopes.sum(axis=0)) + pull
        return float(row_losses.sum(dtype=np.float64) + 0.5 * pull @ (values - prior)), gradient * steps

    bounds = optimize.Bounds(np.append(np.zeros(count), np.full(outputs, -np.inf)))
    with one_scipy_thread():
        found = optimize.minimize(objective, start / steps, jac=True, bounds=bounds, options=SOLVER)
    values = found.x * steps
    return values[:count], values[count:], evaluate(values)[0].astype(np.float64)
