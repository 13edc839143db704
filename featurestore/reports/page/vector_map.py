"""Some test vectors of each run, on their first two principal components."""

from typing import Any

import numpy as np
from scipy.linalg import eigh

from featurestore.errors import DamagedError, NotFoundError
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saved_classifier import pinned_selections
from featurestore.store import Store

MIN_ROWS = 3


class VectorMaps:
    """Makes the maps of several runs, reading each feature once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._products: dict[tuple[str, str, tuple[str, ...]], np.ndarray] = {}

    def of(self, run: Run, ids: list[str]) -> dict[str, Any]:
        """`points` and each axis's share of the `variance`, or else why the map is `missing`."""
        if not run.reads_vectors or not run.features:
            return {"missing": "This run read no stored vectors, so it has no map."}
        if run.kind == "attention":
            return {"missing": "This run read a vector for each token, so it has no map."}
        if len(ids) < MIN_ROWS:
            return {"missing": "This run has too few rows for a map."}
        try:
            products = self._inner_products(run, ids)
        except NotFoundError:
            if run.kind == "auto":  # which also answers rows that lack a feature
                return {"missing": "The store has no vector for some of this run's rows, so it has no map."}
            return {"missing": "The vectors that this run read are no longer in the store, so it has no map."}
        except DamagedError as error:
            return {"missing": f"This run has no map. {error}"}
        values, axes = eigh(products, subset_by_index=[len(ids) - 2, len(ids) - 1])
        values = values[::-1].clip(0)
        axes = axes[:, ::-1]
        points = axes * np.sqrt(values * len(ids)) * np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
        return {"points": points.round(3).tolist(), "variance": (values / (np.trace(products) or 1)).round(4).tolist()}

    def _inner_products(self, run: Run, ids: list[str]) -> np.ndarray:
        """The joined vectors' inner products, which are the sum of each feature's own."""
        keys = [(run.dataset + ":" + run.test_split, str(feature), tuple(ids)) for feature in run.features]
        if not all(key in self._products for key in keys):
            for key, selection in zip(keys, pinned_selections(self._store, run, run.test_split, ids), strict=True):
                if key not in self._products:
                    self._products[key] = _unit_products(selection.take(slice(None)))
        return np.sum([self._products[key] for key in keys], axis=0)


def _unit_products(vectors: np.ndarray) -> np.ndarray:
    """Centred, and scaled to a total variance of 1, so that a feature with large numbers can't hide the others."""
    centred = vectors - vectors.mean(axis=0, dtype=np.float64)
    products = centred @ centred.T
    return products / (np.trace(products) or 1)
