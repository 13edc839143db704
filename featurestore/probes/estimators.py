"""Any scikit-learn estimator as a probe."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.base import clone

from featurestore.errors import InputError, suggest
from featurestore.probes.classifier import Fitted, Problem, Settings, best_on_val
from featurestore.probes.grid import combinations
from featurestore.probes.linear import fit_converged
from featurestore.probes.user_code import blamed_on
from featurestore.util.matrices import by_blocks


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
        unseeded = [name for name, value in self.parameters.items() if name.endswith("random_state") and value is None]
        with blamed_on(self.name):
            estimator = clone(self.estimator, safe=False)
            if changes := dict.fromkeys(unseeded, problem.seed) | settings:
                estimator.set_params(**changes)
            converged = fit_converged(estimator, problem.train)
        predictor = partial(by_blocks, work=partial(self._probabilities, estimator, problem.classes))
        return Fitted(predictor, settings, warnings=() if converged else (f"{self.name} did not converge.",))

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


def _shares(estimator: Any, vectors: np.ndarray) -> np.ndarray | None:
    if hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict_proba(vectors))
    if not hasattr(estimator, "decision_function"):
        return None
    margins = estimator.decision_function(vectors)
    return softmax(np.outer(margins, [-0.5, 0.5]) if margins.ndim == 1 else margins, axis=1)
