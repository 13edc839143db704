"""The rows of a feature that are nearest to a vector or to one of its own rows, in one pass over the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.runs.run import Location
from featurestore.probes.neighbours import distances, in_space, nearest
from featurestore.store import Selection, Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.frames import Records
from featurestore.util.joins import positions_of
from featurestore.util.strings import as_objects

Metric = Literal["euclidean", "cosine"]
Where = str | Sequence[str]
RowName = tuple[str, str]  # a split, and an id in it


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
    where: Where = (),
    dataset: str | Dataset | None = None,
) -> Records[Neighbour]:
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
        where: Look only at the rows that pass these filters, each written as `COL=VALUE`.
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
    store = open_store(store)
    rows = matching(store.resolve(feature, split, dataset), where)
    if id is None:
        return nearest_in(rows, np.reshape(np.asarray(vector), (1, -1)), k, metric)[0]
    queries, own = row_queries(store, feature, [id], id_split, dataset)
    return nearest_in(rows, queries, k, metric, own)[0]


def nearest_in(
    rows: Selection, queries: np.ndarray, k: int, metric: Metric, own: Sequence[RowName] = ()
) -> list[Records[Neighbour]]:
    """The k nearest rows to each query, nearest first. `own` has each query's own row, which is left out."""
    if k < 1:
        raise InputError("k must be 1 or more.")
    queries = np.asarray(queries, np.float32)
    if queries.shape[1] != rows.width or not np.isfinite(queries).all():
        raise InputError(f"The query must be {rows.width} finite numbers, as the feature's rows are.")
    positions, squares = _in_one_pass(rows, in_space(queries, metric), k + 1 if own else k, metric)
    columns = (rows.ids[positions], rows.splits[positions], rows.labels[positions], distances(squares, metric))
    found = []
    for query in range(len(queries)):
        near = [Neighbour(*cells) for cells in zip(*(column[query].tolist() for column in columns), strict=True)]
        others = [row for row in near if not own or (row.split, row.id) != own[query]]
        found.append(Records(others[:k]))
    return found


def matching(rows: Selection, where: Where) -> Selection:
    """The rows whose cells pass some filters, each written as COL=VALUE."""
    if not where:
        return rows
    splits = rows.splits
    kept = np.zeros(len(rows), bool)
    for version in rows.versions:
        split = version.key.split
        passing = rows.dataset.rows(split).ids[rows.dataset.matches(where, split)]
        kept[splits == split] = positions_of(rows.ids[splits == split], passing) >= 0
    return rows.subset(kept)


def row_queries(
    store: Store, feature: str, ids: Sequence[str], split: str | None, dataset: str | Dataset | None
) -> tuple[np.ndarray, list[RowName]]:
    """The vectors of some of a feature's own rows, and each one's split and id."""
    distinct = list(dict.fromkeys(map(str, ids)))
    rows = store.read(feature, split, dataset, ids=distinct)
    places = positions_of(as_objects(map(str, ids)), as_objects(distinct))
    return rows.vectors[places], list(zip(rows.splits[places].tolist(), rows.ids[places].tolist(), strict=True))


def _in_one_pass(rows: Selection, queries: np.ndarray, k: int, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """For each query, the positions of the k nearest rows and their squared distances."""
    positions = np.empty((len(queries), 0), np.int64)
    squares = np.empty((len(queries), 0))
    start = 0
    for vectors in rows.blocks():
        found = nearest(in_space(vectors, metric), queries, k)
        positions = np.hstack([positions, found.positions + start])
        squares = np.hstack([squares, found.squares])
        best = np.lexsort((positions, squares))[:, :k]
        positions = np.take_along_axis(positions, best, axis=1)
        squares = np.take_along_axis(squares, best, axis=1)
        start += len(vectors)
    return positions, squares
