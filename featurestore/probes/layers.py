"""Class probabilities from saved weights, in NumPy, so that a run predicts without torch."""

import numpy as np
from scipy.special import softmax

from featurestore.probes.classifier import Weights
from featurestore.util.matrices import by_blocks


def linear_probabilities(weights: Weights, vectors: np.ndarray) -> np.ndarray:
    return by_blocks(vectors, lambda block: softmax(block @ weights["weight"].T + weights["bias"], axis=1))


def mlp_probabilities(weights: Weights, vectors: np.ndarray) -> np.ndarray:
    features = [name.removesuffix(".weight") for name in weights if name.startswith("features.") and "weight" in name]
    ends = np.cumsum([weights[f"{name}.weight"].shape[1] for name in features])

    def layer(name: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def forward(block: np.ndarray) -> np.ndarray:
        hidden = np.hstack(list(map(layer, features, np.split(block, ends[:-1], axis=1))))
        return softmax(layer("out", layer("middle", hidden.clip(min=0)).clip(min=0)), axis=1)

    return by_blocks(vectors, forward)
