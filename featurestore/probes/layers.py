"""Probabilities from saved weights, in NumPy, so that a run predicts without torch."""

from collections.abc import Callable, Mapping

import numpy as np

from featurestore.scores.targets import CLASSES, Target
from featurestore.util.arrays.matrices import by_blocks

Weights = Mapping[str, np.ndarray]
Predictor = Callable[[np.ndarray], np.ndarray]  # joined vectors -> a probability for each class, or one number

UNITS = "target_units"  # among a network's weights: the mean and deviation of the numbers that it learnt


def linear_probabilities(weights: Weights, vectors: np.ndarray, target: Target = CLASSES) -> np.ndarray:
    return target.activate(linear_scores(weights, vectors) * weights.get("scale", 1) + weights.get("shift", 0))


def linear_scores(weights: Weights, vectors: np.ndarray) -> np.ndarray:
    """Before any calibration."""
    return by_blocks(vectors, lambda block: block @ weights["weight"].T + weights["bias"])


def mlp_probabilities(weights: Weights, vectors: np.ndarray, target: Target = CLASSES) -> np.ndarray:
    features = [name.removesuffix(".weight") for name in weights if name.startswith("features.") and "weight" in name]
    ends = np.cumsum([weights[f"{name}.weight"].shape[1] for name in features])

    def layer(name: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def forward(block: np.ndarray) -> np.ndarray:
        hidden = np.hstack(list(map(layer, features, np.split(block, ends[:-1], axis=1))))
        return target.activate(layer("out", layer("middle", hidden.clip(min=0)).clip(min=0)))

    return in_units(weights, by_blocks(vectors, forward))


def in_units(weights: Weights, outputs: np.ndarray) -> np.ndarray:
    """A network's outputs, in the table's units if it learnt standardized numbers."""
    if UNITS not in weights:
        return outputs
    mean, deviation = weights[UNITS]
    return outputs.astype(np.float64) * deviation + mean
