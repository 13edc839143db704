"""The rows of a feature that are nearest to a vector or to one of its own rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.evaluation.runs.run import Location
from featurestore.probes.neighbours import distances, in_space, nearest_in_blocks
from featurestore.probes.neighbours.index import may_help
from featurestore.probes.neighbours.index_cache import index_of
from featurestore.store import Selection
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import Records
from featurestore.util.memo import Memo

Metric = Literal["euclidean", "cosine"]
Where = str | Sequence[str]
RowName = tuple[str, str]  # a split, and an id in it

# Each takes longer to work out than an index takes to answer.
_filters = Memo(16)
_id_hashes = Memo(4)


@dataclass(frozen=True)
class Neighbour:
    """A row that is near a query.

    Attributes:
        id: The row's id.
        split: Its split.
        label: Its label, or `""`.
        distance: Euclidean, or 1 minus the cosine. It is always exact.
        approximate: Whether an index found the row, so that a nearer one may have been missed.
        recall: If so, the share of the ten nearest rows that the index was measured to find. Else None.
    """

    id: str
    split: str
    label: str
    distance: float
    approximate: bool = field(default=False, kw_only=True)
    recall: float | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Found:
    """The rows that are nearest to one query, in order."""

    rows: Selection
    distances: np.ndarray
    recall: float | None  # of the index, or None after an exact search

    def neighbours(self) -> Records[Neighbour]:
        columns = (self.rows.ids, self.rows.splits, self.rows.labels, self.distances)
        records = zip(*(column.tolist() for column in columns), strict=True)
        return Records(Neighbour(*each, approximate=self.recall is not None, recall=self.recall) for each in records)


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
    exact: bool = True,
    dataset: str | Dataset | None = None,
) -> Records[Neighbour]:
    """Find the rows of a feature that are nearest to a vector, or to one of its own rows.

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
        exact: With False, a feature of 100,000 rows or more is searched through its index, as by `search`.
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
    rows = store.resolve(feature, split, dataset)
    own: list[RowName] = []
    if id is None:
        queries = np.reshape(np.asarray(vector), (1, -1))
    else:
        queries, own = row_queries(store.resolve(feature, id_split, dataset), [id])
    return nearest_in(rows, queries, k, metric, own, where, exact)[0].neighbours()


def nearest_in(
    rows: Selection,
    queries: np.ndarray,
    k: int,
    metric: Metric,
    own: Sequence[RowName] = (),
    where: Where = (),
    exact: bool = False,
) -> list[Found]:
    """The k nearest to each query of the rows that pass the filters. `own` has each query's own row, to leave out.

    `rows` are all that their versions hold. Unless `exact`, a large feature is searched through its index.
    """
    if k < 1:
        raise InputError("k must be 1 or more.")
    rows.check_pooled()
    queries = np.asarray(queries, np.float32)
    if queries.shape[1] != rows.width or not np.isfinite(queries).all():
        raise InputError(f"The query must be {rows.width} finite numbers, as the feature's rows are.")
    queries = in_space(queries, metric)
    allowed = passing(rows, where)
    sought = k + 1 if own else k
    count = len(rows) if allowed is None else int(np.count_nonzero(allowed))
    index = None if exact or not may_help(count, sought) else index_of(rows, metric)
    if index:
        near = index.search(rows, queries, sought, allowed)
    else:
        rows = rows if allowed is None else rows.subset(allowed)
        near = nearest_in_blocks((in_space(block, metric) for block in rows.blocks()), queries, sought)
    found = []
    for query, (positions, squares) in enumerate(zip(near.positions, near.squares, strict=True)):
        listed = rows.subset(positions)
        names = zip(listed.splits.tolist(), listed.ids.tolist(), strict=True)
        others = np.array([place for place, name in enumerate(names) if not own or name != own[query]][:k], np.int64)
        found.append(Found(listed.subset(others), distances(squares[others], metric), index.recall if index else None))
    return found


def passing(rows: Selection, where: Where) -> np.ndarray | None:
    """Which rows pass some filters, each written as COL=VALUE. None if there is no filter."""
    if not where:
        return None
    from featurestore.datasets.columns import conditions

    key = (rows.versions, tuple(conditions(where)))
    return _filters.get(rows.dataset, key, lambda: rows.matches(where))


def row_queries(rows: Selection, ids: Sequence[str]) -> tuple[np.ndarray, list[RowName]]:
    """The vectors of some of a feature's own rows, and each one's split and id."""
    names = list(map(str, ids))
    hashes = _id_hashes.get(rows.dataset, rows.versions, lambda: np.fromiter(map(hash, rows.ids), np.int64, len(rows)))
    own = rows.subset(np.flatnonzero(np.isin(hashes, list(map(hash, names))))).with_ids(names)
    return own.take(slice(None)), list(zip(own.splits.tolist(), own.ids.tolist(), strict=True))
