"""L-BFGS for many independent problems at once, so that one pass over the data serves them all.

Each problem has its own curvature pairs, step length and end. A step that fails is shortened in the next pass.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

MEMORY = 20  # curvature pairs
TOLERANCE = 1e-7  # a problem is solved when a step promises less than this share of its value
ARMIJO = 1e-4
SHORTEST_STEP = 1e-8  # below it, rounding hides any descent

# Both get a line for each of some problems, and those problems' numbers.
Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]  # points -> values, gradients
Precondition = Callable[[np.ndarray, np.ndarray], np.ndarray]  # multiplies by about the inverse Hessian


def minimize(
    evaluate: Evaluate, precondition: Precondition, start: np.ndarray, max_iter: int, least_value: float
) -> tuple[np.ndarray, bool]:
    """The minimum of each convex problem, from a line of `start` each, and whether all were reached.

    A value below `least_value` is held to the same precision as that.
    """
    solution = start.copy()
    active: np.ndarray = np.arange(len(start))
    values, gradients = evaluate(start, active)
    curvature = _Curvature(len(start), precondition)
    lengths: np.ndarray = np.ones(len(start))
    for _ in range(max_iter):
        directions = -curvature.solve(gradients, active)
        slopes = _dot(gradients, directions)
        going = (-slopes > TOLERANCE * np.maximum(values, least_value)) & (lengths > SHORTEST_STEP)
        if not going.any():
            return solution, True
        if not going.all():
            state = (active, values, gradients, directions, slopes, lengths)
            active, values, gradients, directions, slopes, lengths = (each[going] for each in state)
            curvature.keep(going)

        steps = lengths[:, None] * directions
        new_values, new_gradients = evaluate(solution[active] + steps, active)
        changes = new_gradients - gradients
        # In float32 a value is noisier than its slope, and a convex function that still falls has fallen all the way.
        taken = (new_values <= values + ARMIJO * lengths * slopes) | (_dot(new_gradients, steps) <= 0)
        curvature.add(steps * taken[:, None], changes, active)
        solution[active[taken]] += steps[taken]
        values[taken] = new_values[taken]
        gradients[taken] = new_gradients[taken]
        to_lowest = -slopes / np.maximum(_dot(changes, directions), 1e-300)  # were it a parabola
        lengths = np.where(taken, 1, lengths * to_lowest.clip(0.05, 0.5))
    return solution, False


class _Curvature:
    """Recent steps and the changes that they made in the gradients, which correct the preconditioner."""

    def __init__(self, problems: int, precondition: Precondition) -> None:
        self.precondition = precondition
        self.pairs: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=MEMORY)
        self.scales = np.ones(problems)

    def add(self, steps: np.ndarray, changes: np.ndarray, active: np.ndarray) -> None:
        products = _dot(steps, changes)
        usable = products > 0
        if usable.any():
            self.pairs.append((steps, changes, np.divide(1, products, out=np.zeros_like(products), where=usable)))
            np.divide(products, _dot(changes, self.precondition(changes, active)), out=self.scales, where=usable)

    def keep(self, chosen: np.ndarray) -> None:
        self.scales = self.scales[chosen]
        for index, (steps, changes, inverses) in enumerate(list(self.pairs)):
            self.pairs[index] = (steps[chosen], changes[chosen], inverses[chosen])

    def solve(self, gradients: np.ndarray, active: np.ndarray) -> np.ndarray:
        """The two-loop recursion."""
        result = gradients.copy()
        shares = []
        for steps, changes, inverses in reversed(self.pairs):
            shares.append(inverses * _dot(steps, result))
            result -= shares[-1][:, None] * changes
        result = self.scales[:, None] * self.precondition(result, active)
        for steps, changes, inverses in self.pairs:
            result += (shares.pop() - inverses * _dot(changes, result))[:, None] * steps
        return result


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)
