"""The rows of a feature that are nearest to a vector or to one of its own rows, in one pass over the store."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.runs.run import Location
from featurestore.probes.neighbours import distances, in_space
from featurestore.store import Selection
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.matrices import blocks

Metric = Literal["euclidean", "cosine"]


@dataclass(frozen=True)
class Neighbour:
    """A row that is near a query.

    Attributes:
        id: The row's id.
        split: Its split.
        label: Its label, or `""`.
        distance: Euclidean, or 1 minus the cosine.
    """

    id: str
    split: str
    label: str
    distance: float


@public
def nearest_rows(
    store: Location,
    feature: str,
    *,
    vector: np.ndarray | None = None,
    id: str | None = None,
    id_split: str | None = None,
    k: int = 10,
    metric: Metric = "euclidean",
    split: str | None = None,
    dataset: str | Dataset | None = None,
) -> list[Neighbour]:
    """Find the rows of a feature that are nearest to a vector, or to one of its own rows. The search is exact.

    Args:
        store: A store, or its folder or `s3://` URL.
        feature: Its name, as `MODEL:INPUT`, with a view or a version if wanted.
        vector: The query, as wide as the feature.
        id: Or the row to take as the query. It is not among the results.
        id_split: That row's split, where ids repeat.
        k: How many rows.
        metric: The distance.
        split: Look in this split alone.
        dataset: Its name, if the store has several.

    Returns:
        The rows, nearest first.

    Example:
        ```python
        vector = store.read("minilm:claim", "test").vectors[0]
        for row in featurestore.nearest_rows(store, "minilm:claim", vector=vector, split="train", k=3):
            print(row.id, row.label, row.distance)
        ```
    """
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
    all_distances = _distances(rows, np.asarray(vector, np.float32).reshape(1, -1), metric)
    order = np.argsort(all_distances, kind="stable")
    best = order[others[order]][:k]
    columns = (rows.ids, rows.splits, rows.labels, all_distances)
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
