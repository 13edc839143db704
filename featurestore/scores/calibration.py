"""The expected calibration error: how far the confidence in an answer is from how often such answers are right."""

from dataclasses import replace

import numpy as np

from featurestore.scores.answers import UNANSWERED, Answers
from featurestore.scores.intervals import Jackknife, group_sums
from featurestore.scores.score import Sums, SumScore

BINS = 15  # of equal width, as in Guo et al. (2017)
CLEAR_GAP = 3  # in standard errors: a bin's gap above it is taken not to be noise alone


def _gaps(answers: Answers) -> np.ndarray:
    """For each row a 1, and then a column for each bin of confidence: in its own, its outcome less its confidence."""
    assert answers.probabilities is not None
    rows = np.arange(len(answers))
    confidence = np.nan_to_num(answers.probabilities[rows, answers.predicted].astype(float))
    confidence[answers.predicted == UNANSWERED] = 0
    bins = np.linspace(0, 1, BINS + 1)[1:-1].searchsorted(confidence)
    gaps = np.zeros((len(rows), 1 + BINS), order="F")
    gaps[:, 0] = 1
    gaps[rows, 1 + bins] = answers.right - confidence
    return gaps


def _error(totals: np.ndarray) -> np.ndarray:
    return np.abs(totals[:, 1:]).sum(axis=1) / totals[:, 0]


calibration_error = Sums(_gaps, _error)


class CalibrationError(SumScore):
    """Noise only ever adds to a bin's absolute gap, so the interval reaches down by as much as it may have added."""

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return answers.right.astype(float)

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        gaps = group_sums(_gaps(answers)[:, 1:], group) / len(answers)
        errors = np.sqrt(len(gaps)) * gaps.std(axis=0, ddof=1)
        noisy = np.abs(gaps.sum(axis=0)) < CLEAR_GAP * errors
        bias = np.sqrt(2 / np.pi) * errors[noisy].sum()  # the mean of a half-normal
        return replace(super()._jackknife(answers, group), biases=np.array([bias, 0]))

    def _difference(self, answers: Answers, reference: Answers, group: np.ndarray) -> Jackknife:
        ours = self._jackknife(answers, group)
        theirs = self._jackknife(reference, group)
        return replace(ours - theirs, biases=np.subtract.outer(ours.biases, theirs.biases).ravel())
