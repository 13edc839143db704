"""Probabilities from saved weights, in NumPy, so that a run predicts without torch."""

import numpy as np

from featurestore.probes.classifier import Weights
from featurestore.scores.targets import CLASSES, Target
from featurestore.util.matrices import by_blocks


def linear_probabilities(weights: Weights, vectors: np.ndarray, target: Target = CLASSES) -> np.ndarray:
    return by_blocks(vectors, lambda block: target.activate(block @ weights["weight"].T + weights["bias"]))


def mlp_probabilities(weights: Weights, vectors: np.ndarray, target: Target = CLASSES) -> np.ndarray:
    features = [name.removesuffix(".weight") for name in weights if name.startswith("features.") and "weight" in name]
    ends = np.cumsum([weights[f"{name}.weight"].shape[1] for name in features])

    def layer(name: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def forward(block: np.ndarray) -> np.ndarray:
        hidden = np.hstack(list(map(layer, features, np.split(block, ends[:-1], axis=1))))
        return target.activate(layer("out", layer("middle", hidden.clip(min=0)).clip(min=0)))

    return by_blocks(vectors, forward)
