"""The rows of a feature that are nearest to a vector or to one of its own rows, in one pass over the store."""

from dataclasses import dataclass

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.runs.run import Location
from featurestore.probes.neighbours import distances, in_space
from featurestore.store import Selection
from featurestore.store import open as open_store
from featurestore.util.matrices import blocks


@dataclass(frozen=True)
class Neighbour:
    id: str
    split: str
    label: str
    distance: float  # Euclidean, or 1 minus the cosine


def nearest_rows(
    store: Location,
    feature: str,
    *,
    vector: np.ndarray | None = None,
    id: str | None = None,
    id_split: str | None = None,
    k: int = 10,
    metric: str = "euclidean",
    split: str | None = None,
    dataset: str | Dataset | None = None,
) -> list[Neighbour]:
    """The k nearest rows of a split, or of all. The row `id` (of `id_split`, where ids repeat) is left out."""
    if (vector is None) == (id is None):
        raise InputError("Give one query: a vector or a row's id.")
    if k < 1:
        raise InputError("k must be 1 or more.")
    store = open_store(store)
    rows = store.resolve(feature, split, dataset)
    others = np.ones(len(rows), bool)
    if id is not None:
        row = store.read(feature, id_split, dataset, ids=[id])
        vector = row.vectors[0]
        others = (rows.ids != row.ids[0]) | (rows.splits != row.splits[0])
    far = _distances(rows, np.asarray(vector, np.float32).reshape(1, -1), metric)
    order = np.argsort(far, kind="stable")
    best = order[others[order]][:k]
    columns = (rows.ids, rows.splits, rows.labels, far)
    return [Neighbour(*cells) for cells in zip(*(column[best].tolist() for column in columns), strict=True)]


def _distances(rows: Selection, query: np.ndarray, metric: str) -> np.ndarray:
    if query.shape[1] != rows.width or not np.isfinite(query).all():
        raise InputError(f"The query must be {rows.width} finite numbers, as the feature's rows are.")
    query = in_space(query, metric)
    squares = [np.empty(0)]
    for vectors in rows.blocks():
        for block in blocks(len(vectors), rows.width, 2**19):
            gaps = in_space(vectors[block], metric) - query
            squares.append(np.einsum("ij,ij->i", gaps, gaps, dtype=np.float64))
    return distances(np.concatenate(squares), metric)
