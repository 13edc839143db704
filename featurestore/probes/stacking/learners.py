"""The learners of one block: ridge, ridge with a Gaussian kernel, and logistic regression."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import linalg

from featurestore.probes.stacking import losses
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.probes.stacking.saved import Member, gaussian_kernel
from featurestore.probes.stacking.spectrum import Spectrum
from featurestore.util.matrices import Scaler, blocks, build

Kind = Literal["ridge", "kernel", "logistic"]

MOST_LANDMARKS = 2048
LANDMARKS_A_COLUMN = 32  # a narrow block needs few
JITTER = 1e-3  # on the landmarks' kernel, which is singular if two are equal
FOLDS = 5
LOGISTIC_STEPS = 30
LOGIT_SCALE = 0.25  # the sigmoid's slope, which brings logits to about the scale of ridge's scores


@dataclass(frozen=True, eq=False)
class Trial:
    """A learner of a block, and its scores for rows whose groups it did not see. They are 0 where it is absent."""

    candidate: Candidate
    kind: Kind
    penalty: float
    scores: np.ndarray


class Learners:
    """The learners of one block on some rows. They share its scaling and its decomposition."""

    def __init__(self, candidate: Candidate, rows: LabelledRows, seed: int) -> None:
        self.candidate = candidate
        self._present = rows.having(candidate)
        self._rows = rows.where(self._present)
        self._targets = losses.least_squares_targets(rows.task, rows.truth)[self._present]
        self._seed = seed
        numbers = candidate.read(self._rows.numbers)
        self._scaler = _unit_variance(numbers, candidate.counts)
        self._numbers = self._scaler(numbers)

    def ridge(self) -> Trial:
        return self._trial("ridge", *self._linear.best_held_out(self._targets, self._rows.groups))

    def kernel(self) -> Trial:
        return self._trial("kernel", *self._kernel_spectrum().best_held_out(self._targets, self._rows.groups))

    def logistic(self, penalty: float) -> Trial:
        """Cross-validate at ridge's penalty. Times the loss's curvature, that suits logistic regression too."""
        folds = _folds(self._rows, self._seed)
        rotated = self._linear.rotated
        scores = np.empty_like(self._targets)
        for fold in np.unique(folds):
            held = folds == fold
            weight, bias = self._solve_logistic(rotated[~held], self._rows.truth[~held], penalty)
            scores[held] = rotated[held] @ weight + bias
        return self._trial("logistic", scores, penalty)

    def fit(self, kind: Kind, penalty: float) -> Member:
        """Fit one of them on all the rows."""
        mean = self._scaler.mean
        scale = self._scaler.scale
        if kind == "kernel":
            spectrum = self._kernel_spectrum()
            weight = spectrum.ridge(self._targets, penalty)
            return Member(mean, scale, self._whitening @ weight, -spectrum.mean @ weight, self._landmarks)
        if kind == "ridge":
            weight = self._linear.ridge(self._targets, penalty)
            return Member(mean, scale, weight, -self._linear.mean @ weight)
        weight, bias = self._solve_logistic(self._linear.rotated, self._rows.truth, penalty)
        weight = self._linear.axes @ weight
        return Member(mean, scale, weight, bias - self._linear.mean @ weight)

    def _trial(self, kind: Kind, scores: np.ndarray, penalty: float) -> Trial:
        everywhere = np.zeros((len(self._present), scores.shape[1]), np.float32)
        everywhere[self._present] = scores
        return Trial(self.candidate, kind, penalty, everywhere)

    @cached_property
    def _linear(self) -> Spectrum:
        return Spectrum(self._numbers)

    @cached_property
    def _landmarks(self) -> np.ndarray:
        most = min(MOST_LANDMARKS, LANDMARKS_A_COLUMN * self.candidate.width)
        chosen = np.random.default_rng(self._seed).permutation(len(self._numbers))[:most]
        return np.asarray(self._numbers[np.sort(chosen)])

    @cached_property
    def _whitening(self) -> np.ndarray:
        """Nyström's map, after which products of rows equal their kernel, exactly so if all rows are landmarks."""
        landmarks = self._landmarks.astype(np.float64)
        kernel = gaussian_kernel(landmarks, landmarks) + JITTER * np.eye(len(landmarks))
        factor = linalg.cholesky(kernel, overwrite_a=True, check_finite=False)
        return linalg.lapack.dtrtri(factor, overwrite_c=True)[0].astype(np.float32)

    def _kernel_spectrum(self) -> Spectrum:
        def mapped(rows: slice) -> np.ndarray:
            return gaussian_kernel(self._numbers[rows], self._landmarks) @ self._whitening

        return Spectrum(build(len(self._numbers), len(self._landmarks), mapped))

    def _solve_logistic(self, rotated: np.ndarray, truth: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the principal axes, and the bias, of what the block adds to the blind logits."""
        task = self._rows.task
        blind = losses.blind_logits(task, truth)
        curvature = losses.curvatures(task, truth)
        if task == "classes":
            curvature = np.full_like(curvature, curvature.mean())
        # The last line is the bias.
        penalties = np.vstack([np.outer(np.full(rotated.shape[1], penalty), curvature), np.ones_like(curvature)])
        squares = np.append(self._linear.squares, len(truth))
        steps = 1 / np.sqrt(np.outer(squares, curvature) + penalties)

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            weights = point.reshape(steps.shape) * steps
            gradient = penalties * weights
            value = 0.5 * float(np.vdot(weights, gradient))
            single = weights.astype(np.float32)
            for rows in blocks(len(truth), sum(steps.shape), 2**23):
                logits = rotated[rows] @ single[:-1] + (single[-1] + blind)
                row_losses, slopes = losses.losses_and_slopes(task, logits, truth[rows])
                value += float(row_losses.sum(dtype=np.float64))
                gradient[:-1] += rotated[rows].T @ slopes
                gradient[-1] += slopes.sum(axis=0)
            return value, (gradient * steps).ravel()

        found = losses.minimized(objective, np.zeros(steps.size), LOGISTIC_STEPS)
        weights = (LOGIT_SCALE * found.reshape(steps.shape) * steps).astype(np.float32)
        return weights[:-1], weights[-1]


def _unit_variance(numbers: np.ndarray, one_scale: bool) -> Scaler:
    """A scaler to a total variance of 1, to which each column adds alike unless they keep one scale."""
    scaler = Scaler.fit(numbers)
    varying = np.ptp(numbers, axis=0) > 0
    if one_scale:
        total = float(np.square(scaler.scale[varying]).sum()) or 1.0
        return Scaler(scaler.mean, np.full_like(scaler.scale, total**0.5))
    return Scaler(scaler.mean, scaler.scale * np.float32(max(1, varying.sum()) ** 0.5))


def _folds(rows: LabelledRows, seed: int) -> np.ndarray:
    """A fold for each row. Groups stay whole, and are dealt out class by class."""
    _, firsts, numbers = np.unique(rows.groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(firsts))
    order = np.lexsort((shuffled, rows.truth[firsts].argmax(axis=1)))
    return (np.argsort(order) % FOLDS)[numbers]
