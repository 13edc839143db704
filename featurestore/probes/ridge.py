"""Ridge regression on the numbers, or on a column of zeros and ones for each class."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, Problem, Settings, best_on_val
from featurestore.probes.layers import linear_probabilities
from featurestore.probes.solvers.calibration import calibrate
from featurestore.probes.solvers.ridge_path import RidgePath


class Ridge:
    """Least squares in closed form, with the penalty chosen on val. Its probabilities are calibrated there too."""

    name = "ridge"
    kind = "ridge"
    stops_on_val = False

    def __init__(self, alpha: Sequence[float]) -> None:
        if not alpha or not all(isinstance(each, int | float) and 0 < each < math.inf for each in alpha):
            raise InputError("--alpha must be a number above 0.")
        self.options: Settings = {"alpha": sorted(set(map(float, alpha)))}

    def fit(self, problem: Problem) -> Fitted:
        return best_on_val(self._fits(problem, self.options["alpha"]), problem)

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        return next(self._fits(problem, [settings["alpha"]]))

    def _fits(self, problem: Problem, alphas: Sequence[float]) -> Iterator[Fitted]:
        path = RidgePath(problem.train.vectors, problem.target.as_matrix(problem.train.labels, problem.classes))
        for alpha in alphas:
            weight, bias = path.solve(alpha)
            weights = {"weight": weight, "bias": bias}
            calibration = calibrate(problem, weights)
            weights.update(calibration)
            predictor = partial(linear_probabilities, weights, target=problem.target)
            yield Fitted(predictor, {"alpha": alpha}, weights, calibration=calibration)
