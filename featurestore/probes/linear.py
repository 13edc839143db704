"""Logistic regression and the linear SVM, with scikit-learn's objectives."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, LabelledVectors, Problem, Settings, best_on_val
from featurestore.probes.grid import LOGISTIC_C
from featurestore.probes.layers import linear_probabilities
from featurestore.probes.solvers.calibration import calibrate
from featurestore.probes.solvers.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    Loss,
    SquaredEpsilonInsensitive,
    SquaredHinge,
    balanced_weights,
)
from featurestore.probes.solvers.whitened import MAX_WHITENED, Solution, Whitened, one_scipy_thread

FEW_CLASSES = 8  # each further so many make a problem as much larger as its rows and columns do


class Linear:
    """A linear classifier, with C chosen on val."""

    name: str
    kind: str
    large: int  # numbers in train, from which whitening beats scikit-learn's solver for classes
    needs_calibration = False
    stops_on_val = False

    def __init__(self, c: Sequence[float], max_iter: int, class_weight: str | None = None) -> None:
        if not c or not all(isinstance(each, int | float) and 0 < each < math.inf for each in c):
            raise InputError("C must be a number above 0.")
        if max_iter < 1:
            raise InputError("--max-iter must be 1 or more.")
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.options: Settings = {"C": sorted(set(map(float, c))), "max_iter": max_iter}
        if class_weight:
            self.options["class_weight"] = class_weight

    def estimator(self, c: float) -> Any:
        raise NotImplementedError

    def loss(self, problem: Problem) -> Loss:
        raise NotImplementedError

    def fit(self, problem: Problem) -> Fitted:
        costs = self.options["C"]
        # The highest costs take most of the time. A user's own are all tried.
        stop_early = tuple(costs) == LOGISTIC_C and self._whitens(problem)
        return best_on_val(self._fits(problem, costs), problem, stop_early)

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        return next(self._fits(problem, [settings["C"]]))

    def _whitens(self, problem: Problem) -> bool:
        """Whether our own solver is used. Small problems of classes go to scikit-learn's."""
        vectors = problem.train.vectors
        large = vectors.size * max(1, problem.classes // FEW_CLASSES) > self.large
        return problem.target.task != "classes" or (large and min(vectors.shape) <= MAX_WHITENED)

    def _fits(self, problem: Problem, costs: Sequence[float]) -> Iterator[Fitted]:
        train = problem.train
        whitened = Whitened(train.vectors, self.loss(problem)) if self._whitens(problem) else None
        for c in costs:
            solution = whitened.solve(c, self.max_iter) if whitened else self._solve(train, c)
            yield self._fitted(problem, c, *solution)

    def _solve(self, train: LabelledVectors, c: float) -> Solution:
        estimator = self.estimator(c)
        with one_scipy_thread():
            converged = fit_converged(estimator, train)
        return estimator.coef_, estimator.intercept_, converged

    def _yes_or_no(self, problem: Problem) -> tuple[np.ndarray, np.ndarray | None]:
        """A column of truth for each output, and the weights of its other rows and of its own."""
        truth = problem.target.as_matrix(problem.train.labels, problem.classes)
        against_rest = problem.target.task == "classes" and problem.classes > 2
        if problem.target.task == "classes" and not against_rest:
            truth = truth[:, 1:]
        if not self.class_weight:
            return truth, None
        own = truth.sum(axis=0)
        if against_rest:  # liblinear weights only a class's own rows
            return truth, np.stack([np.ones(len(own)), balanced_weights(problem.train.labels)])
        return truth, len(truth) / 2 / np.maximum([len(truth) - own, own], 1)

    def _fitted(self, problem: Problem, c: float, weight: np.ndarray, bias: np.ndarray, converged: bool) -> Fitted:
        truth = problem.train.labels
        if problem.target.task == "regression":  # back from standard deviations
            weight = weight * truth.std()
            bias = bias * truth.std() + truth.mean()
        elif len(weight) < problem.classes:  # two classes share one score
            weight = np.vstack([-weight, weight]) / 2
            bias = bias * [-0.5, 0.5]
        weights = {"weight": weight.astype(np.float64), "bias": bias.astype(np.float64)}
        calibration = calibrate(problem, weights) if self.needs_calibration else {}
        weights.update(calibration)
        warning = f"The {self.name} solver did not converge at C = {c:g}. Raise --max-iter, or lower --c."
        predictor = partial(linear_probabilities, weights, target=problem.target)
        return Fitted(predictor, {"C": c}, weights, warnings=() if converged else (warning,), calibration=calibration)


class Logistic(Linear):
    name = "logistic"
    kind = "logistic"
    large = 2**23

    def estimator(self, c: float) -> Any:
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(C=c, max_iter=self.max_iter, class_weight=self.class_weight)

    def loss(self, problem: Problem) -> Loss:
        truth = problem.train.labels
        if problem.target.task == "regression":
            raise InputError("Logistic regression can't predict numbers. Use ridge.")
        if problem.target.task == "classes" and problem.classes > 2:
            return CrossEntropy(truth, balanced_weights(truth) if self.class_weight else None)
        return BinaryCrossEntropy(*self._yes_or_no(problem))


class Svm(Linear):
    name = "svm"
    kind = "svm"
    large = 2**20
    needs_calibration = True

    def estimator(self, c: float) -> Any:
        from sklearn.svm import LinearSVC

        # The dual solver seldom converges on unscaled states, and the default tolerance stops the primal too soon.
        return LinearSVC(C=c, dual=False, tol=1e-6, max_iter=self.max_iter, class_weight=self.class_weight)

    def loss(self, problem: Problem) -> Loss:
        truth = problem.train.labels
        if problem.target.task == "regression":
            return SquaredEpsilonInsensitive((truth - truth.mean()) / truth.std())
        return SquaredHinge(*self._yes_or_no(problem))


def fit_converged(estimator: Any, train: LabelledVectors) -> bool:
    """Fit a scikit-learn estimator, and tell whether it converged."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        estimator.fit(train.vectors, train.labels)
    return not any(issubclass(warning.category, ConvergenceWarning) for warning in caught)
