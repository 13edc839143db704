"""Logistic regression and the linear SVM."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, LabelledVectors, Problem, Settings, best_on_val
from featurestore.probes.layers import linear_probabilities
from featurestore.probes.whitened import (
    LINEAR_SVC,
    LOGISTIC_REGRESSION,
    Objective,
    Solution,
    Whitened,
    one_scipy_thread,
)

MAX_WHITENED = 24_576  # columns, or rows if those are fewer: it holds 12 bytes for each pair


class Linear:
    """A linear classifier, with C chosen on val."""

    name: str
    kind: str
    objective: Objective
    large: int  # numbers in train, from which whitening beats scikit-learn's solver
    stops_on_val = False

    def __init__(self, c: Sequence[float], max_iter: int) -> None:
        if not c or not all(isinstance(each, int | float) and 0 < each < math.inf for each in c):
            raise InputError("C must be a number above 0.")
        if max_iter < 1:
            raise InputError("--max-iter must be 1 or more.")
        self.max_iter = max_iter
        self.options: Settings = {"C": sorted(set(map(float, c))), "max_iter": max_iter}

    def estimator(self, c: float) -> Any:
        raise NotImplementedError

    def fit(self, problem: Problem) -> Fitted:
        return best_on_val(self._fits(problem.train, self.options["C"]), problem)

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        return next(self._fits(problem.train, [settings["C"]]))

    def _fits(self, train: LabelledVectors, costs: Sequence[float]) -> Iterator[Fitted]:
        rows, width = train.vectors.shape
        large = rows * width > self.large and min(rows, width) <= MAX_WHITENED
        whitened = Whitened(train, self.objective) if large else None
        for c in costs:
            solution = whitened.solve(c, self.max_iter) if whitened else self._solve(train, c)
            yield self._fitted(c, *solution)

    def _solve(self, train: LabelledVectors, c: float) -> Solution:
        estimator = self.estimator(c)
        with one_scipy_thread():
            converged = fit_converged(estimator, train)
        return estimator.coef_, estimator.intercept_, converged

    def _fitted(self, c: float, coefficients: np.ndarray, intercepts: np.ndarray, converged: bool) -> Fitted:
        if len(coefficients) == 1:  # two classes share one score
            coefficients = np.vstack([-coefficients, coefficients]) / 2
            intercepts = intercepts * [-0.5, 0.5]
        weights = {"weight": coefficients.astype(np.float64), "bias": intercepts.astype(np.float64)}
        warning = f"The {self.name} solver did not converge at C = {c:g}. Raise --max-iter, or lower --c."
        predictor = partial(linear_probabilities, weights)
        return Fitted(predictor, {"C": c}, weights, warnings=() if converged else (warning,))


class Logistic(Linear):
    name = "logistic"
    kind = "logistic"
    objective = LOGISTIC_REGRESSION
    large = 2**23

    def estimator(self, c: float) -> Any:
        return LogisticRegression(C=c, max_iter=self.max_iter)


class Svm(Linear):
    name = "svm"
    kind = "svm"
    objective = LINEAR_SVC
    large = 2**20

    def estimator(self, c: float) -> Any:
        # The dual solver seldom converges on unscaled states, and the default tolerance stops the primal too soon.
        return LinearSVC(C=c, dual=False, tol=1e-6, max_iter=self.max_iter)


def fit_converged(estimator: Any, train: LabelledVectors) -> bool:
    """Fit a scikit-learn estimator, and tell whether it converged."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        estimator.fit(train.vectors, train.labels)
    return not any(issubclass(warning.category, ConvergenceWarning) for warning in caught)
