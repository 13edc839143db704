"""A fitted stack. It predicts with NumPy alone, and is saved as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from featurestore.scores.targets import Target
from featurestore.util.arrays.matrices import blocks


@dataclass(frozen=True, eq=False)
class Member:
    """One learner of one block: a linear map of its scaled numbers, or of their kernel with some train rows."""

    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray  # a column for each output
    bias: np.ndarray
    landmarks: np.ndarray | None = None

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """Its scores. Zero stands for no evidence."""
        scaled = (numbers - self.mean) / self.scale
        if self.landmarks is not None:
            scaled = gaussian_kernel(scaled, self.landmarks)
        return scaled @ self.weight + self.bias


@dataclass(frozen=True, eq=False)
class Stack:
    """Members, and the weights that combine their scores.

    It takes its blocks side by side, with NaN where a row lacks one. `weights` and `biases` have a first line for
    any row, and then one for each line of `patterns`, which marks the members that such rows have.
    """

    target: Target
    members: list[Member]
    starts: np.ndarray  # the first column of each member's block
    weights: np.ndarray
    biases: np.ndarray
    patterns: np.ndarray

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """Probabilities, or for regression one column of values."""
        widest = max(len(member.weight) for member in self.members)
        return np.concatenate([self._outputs(matrix[rows]) for rows in blocks(len(matrix), 4 * widest)])

    def _outputs(self, matrix: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(self.members), len(matrix), self.biases.shape[1]))
        present = np.empty((len(matrix), len(self.members)), bool)
        for place, member in enumerate(self.members):
            start = self.starts[place]
            numbers = matrix[:, start : start + len(member.mean)]
            rows = ~np.isnan(numbers).any(axis=1)
            scores[place, rows] = member(numbers[rows])
            present[:, place] = rows
        return self.target.activate(combined(scores, present, self.weights, self.biases, self.patterns))

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in ("starts", "weights", "biases", "patterns")}
        for place, member in enumerate(self.members):
            arrays |= {f"{place}.{name}": array for name, array in vars(member).items() if array is not None}
        return arrays

    @classmethod
    def from_arrays(cls, target: Target, arrays: Mapping[str, np.ndarray]) -> "Stack":
        members = []
        for place in range(len(arrays["starts"])):
            prefix = f"{place}."
            own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
            members.append(Member(**own))
        return cls(target, members, arrays["starts"], arrays["weights"], arrays["biases"], arrays["patterns"])


def combined(
    scores: np.ndarray, present: np.ndarray, weights: np.ndarray, biases: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """The weighted sum of the members' scores, each row by the weights of its own pattern."""
    lines = np.zeros(len(present), int)
    for line, pattern in enumerate(patterns, 1):
        lines[(present == pattern).all(axis=1)] = line
    return np.einsum("mrk,rm->rk", scores, weights[lines]) + biases[lines]


def gaussian_kernel(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """exp(-|row - landmark|² / 2), for numbers that were scaled to a total variance of 1."""
    exponents = rows @ landmarks.T
    exponents -= 0.5 * np.einsum("ij,ij->i", rows, rows)[:, None]
    exponents -= 0.5 * np.einsum("ij,ij->i", landmarks, landmarks)
    return np.exp(exponents.clip(-30, 0, out=exponents), out=exponents)  # below that, denormals would slow products
