"""Any scikit-learn estimator as a probe."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import get_tags

from featurestore.errors import InputError, suggest
from featurestore.probes.classifier import Fitted, LabelledVectors, Problem, Settings, best_on_val
from featurestore.probes.grid import combinations
from featurestore.probes.layers import Predictor
from featurestore.probes.linear import fit_converged
from featurestore.probes.user_code import blamed_on
from featurestore.util.arrays.matrices import by_blocks


class Estimator:
    """An estimator, with a grid of values for its `set_params`. An unset `random_state` becomes the run's seed."""

    kind = "estimator"
    stops_on_val = False

    def __init__(self, name: str, estimator: Any, axes: dict[str, list[Any]]) -> None:
        self.name = name
        self.estimator = estimator
        self.grid = combinations(axes)
        self.parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
        for setting in axes.keys() - self.parameters.keys():
            raise InputError(f"{name} has no parameter {setting!r} for a grid. {suggest(setting, self.parameters)}")
        self.options: Settings = {"grid": axes}

    def fit(self, problem: Problem) -> Fitted:
        return best_on_val((self.refit(problem, settings) for settings in self.grid), problem)

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        train = problem.train
        task = problem.target.task
        if task == "regression" and isinstance(self.estimator, BaseEstimator) and is_classifier(self.estimator):
            raise InputError(f"{self.name} is a classifier, and the labels are numbers. Use a regressor.")
        if task == "multilabel" and not (problem.classes > 1 and _takes_sets(self.estimator)):
            return self._one_against_rest(problem, settings)
        labels = train.labels.astype(np.int8) if task == "multilabel" else train.labels
        estimator, converged = self._fit(LabelledVectors(train.vectors, labels), settings, problem.seed)
        work = {"classes": self._probabilities, "multilabel": self._of_sets, "regression": self._numbers}[task]
        return self._fitted(partial(work, estimator, problem.classes), settings, converged)

    def _one_against_rest(self, problem: Problem, settings: Settings) -> Fitted:
        """An estimator for each label. One that every train row has is always given."""
        train = problem.train
        fits = {
            label: self._fit(LabelledVectors(train.vectors, truth.astype(np.int8)), settings, problem.seed)
            for label, truth in enumerate(train.labels.T)
            if not truth.all()
        }

        def work(vectors: np.ndarray) -> np.ndarray:
            probabilities = np.ones((len(vectors), problem.classes))
            for label, (estimator, _) in fits.items():
                probabilities[:, label] = self._probabilities(estimator, 2, vectors)[:, 1]
            return probabilities

        return self._fitted(work, settings, all(converged for _, converged in fits.values()))

    def _fit(self, train: LabelledVectors, settings: Settings, seed: int) -> tuple[Any, bool]:
        unseeded = [name for name, value in self.parameters.items() if name.endswith("random_state") and value is None]
        with blamed_on(self.name):
            estimator = clone(self.estimator, safe=False)
            if changes := dict.fromkeys(unseeded, seed) | settings:
                estimator.set_params(**changes)
            return estimator, fit_converged(estimator, train)

    def _fitted(self, work: Predictor, settings: Settings, converged: bool) -> Fitted:
        warnings = () if converged else (f"{self.name} did not converge.",)
        return Fitted(partial(by_blocks, work=work), settings, warnings=warnings)

    def _numbers(self, estimator: Any, outputs: int, vectors: np.ndarray) -> np.ndarray:
        with blamed_on(self.name):
            predicted = np.asarray(estimator.predict(vectors), np.float64)
        if predicted.size != len(vectors) or not np.isfinite(predicted).all():
            raise InputError(f"{self.name} must predict one finite number a row.")
        return predicted.reshape(-1, outputs)

    def _of_sets(self, estimator: Any, classes: int, vectors: np.ndarray) -> np.ndarray:
        with blamed_on(self.name):
            if not hasattr(estimator, "predict_proba"):
                has_margins = hasattr(estimator, "decision_function")
                return expit(estimator.decision_function(vectors)) if has_margins else estimator.predict(vectors) * 1.0
            shares = estimator.predict_proba(vectors)
        if isinstance(shares, list):  # a matrix for each label, whose last column is that of having it
            return np.column_stack([each[:, -1] for each in shares])
        return np.asarray(shares)

    def _probabilities(self, estimator: Any, classes: int, vectors: np.ndarray) -> np.ndarray:
        """Probabilities whose largest is at the class that the estimator predicts. An SVC's own need not be."""
        with blamed_on(self.name):
            predicted = np.asarray(estimator.predict(vectors))
            if predicted.shape != (len(vectors),) or not np.isin(predicted, np.arange(classes)).all():
                raise InputError(f"{self.name} must predict one class a row. Is it a regressor?")
            certain = (predicted[:, None] == np.arange(classes)).astype(float)
            shares = _shares(estimator, vectors)
        if shares is None or shares.shape != certain.shape:
            return certain
        return np.where((shares.argmax(axis=1) == predicted)[:, None], shares, certain)


def _takes_sets(estimator: Any) -> bool:
    """Whether an estimator learns several labels a row by itself."""
    if not isinstance(estimator, BaseEstimator) or not is_classifier(estimator):
        return False
    tags = get_tags(estimator)
    return bool(
        tags.classifier_tags.multi_label
        or not tags.target_tags.single_output
        or isinstance(estimator, OneVsRestClassifier)
    )


def _shares(estimator: Any, vectors: np.ndarray) -> np.ndarray | None:
    if hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict_proba(vectors))
    if not hasattr(estimator, "decision_function"):
        return None
    margins = estimator.decision_function(vectors)
    return softmax(np.outer(margins, [-0.5, 0.5]) if margins.ndim == 1 else margins, axis=1)
