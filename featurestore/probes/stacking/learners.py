"""The learners of one block: ridge, ridge with a Gaussian kernel, and logistic regression."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import linalg

from featurestore.probes.solvers.losses import BinaryCrossEntropy, CrossEntropy
from featurestore.probes.solvers.whitened import Whitened
from featurestore.probes.stacking import losses
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.probes.stacking.saved import Member, gaussian_kernel
from featurestore.probes.stacking.spectrum import Spectrum
from featurestore.util.arrays.matrices import Scaler, build

Kind = Literal["ridge", "kernel", "logistic"]

MOST_LANDMARKS = 2048
LANDMARKS_A_COLUMN = 32  # a narrow block needs few
JITTER = 1e-3  # on the landmarks' kernel, which is singular if two are equal
FOLDS = 5
FEW_FOLDS = 3
MANY_ROWS = 4000  # from which two thirds of them teach nearly as much as four fifths
LOGISTIC_STEPS = 20  # further steps hardly change an answer
LOGIT_SCALE = 0.25  # the sigmoid's slope, which brings logits to about the scale of ridge's scores


@dataclass(frozen=True, eq=False)
class Trial:
    """A learner of a block, and its scores for rows whose groups it did not see. They are 0 where it is absent."""

    candidate: Candidate
    kind: Kind
    penalty: float
    scores: np.ndarray
    member: Member | None = None  # its fit on all the rows, where that was cheap to have and is costly to repeat


class Learners:
    """The learners of one block on some rows. They share its scaling."""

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
        spectrum = self._kernel_spectrum()
        scores, penalty = spectrum.best_held_out(self._targets, self._rows.groups)
        return replace(self._trial("kernel", scores, penalty), member=self._kernel_member(spectrum, penalty))

    def logistic(self, penalty: float) -> Trial:
        """Cross-validate at ridge's penalty. Times the loss's curvature, that suits logistic regression too."""
        folds = _folds(self._rows, self._seed)
        scores = np.empty_like(self._targets)
        for fold in np.unique(folds):
            held = folds == fold
            weight, bias = _logistic(self._numbers[~held], self._rows.where(~held), penalty)
            scores[held] = self._numbers[held] @ weight + bias
        return self._trial("logistic", scores, penalty)

    def fit(self, kind: Kind, penalty: float) -> Member:
        """Fit one of them on all the rows."""
        mean = self._scaler.mean
        scale = self._scaler.scale
        if kind == "kernel":
            return self._kernel_member(self._kernel_spectrum(), penalty)
        if kind == "ridge":
            weight = self._linear.ridge(self._targets, penalty)
            return Member(mean, scale, weight, -self._linear.mean @ weight)
        return Member(mean, scale, *_logistic(self._numbers, self._rows, penalty))

    def _kernel_member(self, spectrum: Spectrum, penalty: float) -> Member:
        weight = spectrum.ridge(self._targets, penalty)
        scaler = self._scaler
        return Member(scaler.mean, scaler.scale, self._whitening @ weight, -spectrum.mean @ weight, self._landmarks)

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
        kernel = gaussian_kernel(landmarks, landmarks)
        kernel[np.diag_indices(len(kernel))] += JITTER
        factor = linalg.cholesky(kernel, overwrite_a=True, check_finite=False)
        return linalg.lapack.dtrtri(factor, overwrite_c=True)[0].astype(np.float32)

    def _kernel_spectrum(self) -> Spectrum:
        def mapped(rows: slice) -> np.ndarray:
            return gaussian_kernel(self._numbers[rows], self._landmarks) @ self._whitening

        return Spectrum(build(len(self._numbers), len(self._landmarks), mapped))


def _logistic(numbers: np.ndarray, rows: LabelledRows, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """The weight and bias of what some numbers add to the blind logits. A label that never varies gets none."""
    weight = np.zeros((numbers.shape[1], rows.truth.shape[1]), np.float32)
    bias = np.zeros(rows.truth.shape[1], np.float32)
    varying = np.flatnonzero(np.ptp(rows.truth, axis=0))
    if not len(varying):
        return weight, bias
    truth = rows.truth[:, varying]
    loss = CrossEntropy(truth.argmax(axis=1), None) if rows.task == "classes" else BinaryCrossEntropy(truth > 0, None)
    c = 1 / (penalty * float(losses.curvatures(rows.task, truth).mean()))
    slopes, intercepts, _ = Whitened(numbers, loss).solve(c, LOGISTIC_STEPS)
    added = intercepts - losses.blind_logits(rows.task, truth)
    weight[:, varying] = LOGIT_SCALE * slopes.T
    bias[varying] = LOGIT_SCALE * (added - added.mean() if rows.task == "classes" else added)
    return weight, bias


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
    return (np.argsort(order) % (FOLDS if len(rows) < MANY_ROWS else FEW_FOLDS))[numbers]
