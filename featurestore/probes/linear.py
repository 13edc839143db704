"""Logistic regression and the linear SVM."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, Part, Settings, Task, best_on_val
from featurestore.probes.hinge import SquaredHinge
from featurestore.probes.layers import linear_probabilities

LIBLINEAR_CELLS = 2**22  # liblinear uses one core and no BLAS, so larger tasks would take it hours

Solution = tuple[np.ndarray, np.ndarray, bool]  # coefficients, intercepts, and whether the solver converged


class Linear:
    name: str
    stops_on_val = False

    def __init__(self, c: Sequence[float], max_iter: int) -> None:
        if not c or not all(isinstance(each, int | float) and 0 < each < math.inf for each in c):
            raise InputError("C must be a number above 0.")
        if max_iter < 1:
            raise InputError("--max-iter must be 1 or more.")
        self.max_iter = max_iter
        self.options: Settings = {"C": sorted(set(map(float, c))), "max_iter": max_iter}

    def fit(self, task: Task) -> Fitted:
        return best_on_val((self.refit(task, {"C": c}) for c in self.options["C"]), task.val)

    def refit(self, task: Task, settings: Settings) -> Fitted:
        coefficients, intercepts, converged = self.solve(task.train, settings["C"])
        if len(coefficients) == 1:  # two classes share one score
            coefficients, intercepts = np.vstack([-coefficients, coefficients]) / 2, intercepts * [-0.5, 0.5]
        weights = {"weight": coefficients.astype(np.float64), "bias": intercepts.astype(np.float64)}
        warning = (
            f"The {self.name} solver did not converge at C = {settings['C']:g}. "
            f"Raise --max-iter (now {self.max_iter}), lower --c, or scale the vectors with --standardize."
        )
        return Fitted(
            partial(linear_probabilities, weights), settings, weights, warnings=() if converged else (warning,)
        )

    def solve(self, train: Part, c: float) -> Solution:
        raise NotImplementedError


class Logistic(Linear):
    name = "logistic"

    def solve(self, train: Part, c: float) -> Solution:
        return _solution(LogisticRegression(C=c, max_iter=self.max_iter), train)


class Svm(Linear):
    name = "svm"

    def solve(self, train: Part, c: float) -> Solution:
        if train.vectors.size > LIBLINEAR_CELLS:
            return SquaredHinge(train, c).minimize(self.max_iter)
        # The dual solver seldom converges on unscaled states, and the default tolerance stops the primal far too soon.
        return _solution(LinearSVC(C=c, dual=False, tol=1e-6, max_iter=self.max_iter), train)


def fit_converged(estimator: Any, train: Part) -> bool:
    """Fit a scikit-learn estimator, and tell whether it converged."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        estimator.fit(train.vectors, train.labels)
    return not any(issubclass(warning.category, ConvergenceWarning) for warning in caught)


def _solution(estimator: Any, train: Part) -> Solution:
    converged = fit_converged(estimator, train)
    return estimator.coef_, estimator.intercept_, converged
