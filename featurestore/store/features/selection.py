"""The rows that a read returns, joined to their table by id."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from featurestore.datasets.dataset import Dataset, Positions
from featurestore.datasets.tasks import Task, as_numbers, as_values
from featurestore.errors import InputError, NotFoundError
from featurestore.store.features.sources import Published
from featurestore.store.features.tokens import StoredTokens
from featurestore.store.features.versions import Version
from featurestore.store.io.arrays import Array
from featurestore.store.io.blocks import block_rows, fetch, grouped, rebatch, reorder
from featurestore.store.io.documents import digest
from featurestore.util.arrays.frames import data_frame
from featurestore.util.arrays.joins import examples, positions_of
from featurestore.util.arrays.matrices import row_checksums
from featurestore.util.arrays.strings import as_objects, for_caller
from featurestore.util.arrays.tokens import is_token_view
from featurestore.util.memo import Memo

if TYPE_CHECKING:
    import pandas as pd

    from featurestore.datasets.columns import Where

Ids = Iterable[str | int] | np.ndarray
FEW_IN_A_CHUNK = 4  # rows; more are read faster with the whole chunk

_joins = Memo(4)  # a server resolves the same versions for every request


@dataclass(frozen=True, eq=False)
class _Rows:
    ids: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    view: str
    dataset: Dataset
    versions: tuple[Version, ...]
    _owners: np.ndarray = field(repr=False)  # each row's index in `versions`

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def version(self) -> Version:
        """The version that was read. A read of several splits has one for each, in `versions`."""
        return self.versions[0]

    @property
    def splits(self) -> np.ndarray:
        """Each row's split."""
        return np.array([version.key.split for version in self.versions])[self._owners]


@dataclass(frozen=True, eq=False)
class Features(_Rows):
    """Vectors with their rows' ids and labels, as `Store.read` returns them.

    Attributes:
        vectors: A float32 array of shape (rows, width). For a token view, all the rows' tokens end to end.
        offsets: For a token view, where each row starts in `vectors`, and then where the last ends. Else None.
        token_ids: For a token view, each token's id: -1 for an image's patch, and -2 for its class token. Else None.
        ids: Each row's id.
        labels: Each row's class, or "" if it has none. For a regression, floats with NaN for none. For multi-label
            data, a list of labels for each row, or None if it is unlabelled.
        columns: The table's columns that were asked for, by name, as strings with "" for a blank.
        groups: Each row's group, or None if the dataset has no groups.
        splits: Each row's split.
        digests: Each row's content digest.
        view: The view that was read.
        dataset: The version of the dataset that the labels come from.
        versions: The version that was read on each split. `version` is the first.
    """

    vectors: np.ndarray
    digests: np.ndarray = field(repr=False)
    columns: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    offsets: np.ndarray | None = field(default=None, repr=False)
    token_ids: np.ndarray | None = field(default=None, repr=False)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each vector: `id`, `split`, `label`, any `group`, the columns that were read, and `vector`.

        A column that has one of those names, and other cells, is called `table:NAME`.
        """
        cells = {"id": self.ids, "split": self.splits, "label": self.labels}
        if self.groups is not None:
            cells["group"] = self.groups
        for name, column in self.columns.items():
            if name not in cells and name != "vector":
                cells[name] = column
            elif getattr(self.dataset.roles, name, None) != name:
                cells[f"table:{name}"] = column
        by_row = self.vectors if self.offsets is None else np.split(self.vectors, self.offsets[1:])[:-1]
        return data_frame(cells | {"vector": list(by_row)})


@dataclass(frozen=True, eq=False)
class Selection(_Rows):
    """The rows of a read, with the vectors still in the store, as `Store.resolve` returns them.

    Attributes:
        ids: Each row's id.
        labels: Each row's label as a string, or "" if it has none. Several labels are a JSON array.
        groups: Each row's group, or None if the dataset has no groups.
        splits: Each row's split.
        split_positions: Where each row stands among the dataset's rows of its split.
        width: The length of each vector.
        view: The view that will be read.
        dataset: The version of the dataset that the labels come from.
        versions: The version that will be read on each split. `version` is the first.
    """

    split_positions: np.ndarray = field(repr=False)
    _positions: np.ndarray = field(repr=False)  # within the row's version

    @property
    def width(self) -> int:
        return max(version.views[self.view] for version in self.versions)

    @cached_property
    def digests(self) -> np.ndarray:
        digests = np.empty(len(self), "S16")
        for owner, places in grouped(self._owners):
            digests[places] = self.versions[owner].digests()[self._positions[places]]
        return digests

    @cached_property
    def vectors_digest(self) -> str:
        """A digest that changes with any of the vectors, and with their order. It reads none of them."""
        self.check_pooled()
        arrays = [version.arrays[self.view].describe() for version in self.versions]
        order = [digest(np.ascontiguousarray(column).data) for column in (self._owners, self._positions)]
        return digest(json.dumps([arrays, order]).encode())

    @property
    def truncated(self) -> np.ndarray:
        """Whether each row's text was truncated to the model's length limit."""
        truncated = np.zeros(len(self), bool)
        for owner, places in grouped(self._owners):
            truncated[places] = np.isin(self._positions[places], self.versions[owner].truncated_positions())
        return truncated

    def take(self, positions: Positions | slice) -> np.ndarray:
        """The vectors of some rows of this selection."""
        chosen = positions if isinstance(positions, slice) or len(positions) else slice(0)
        vectors = np.empty((len(self._owners[chosen]), self.width), np.float32)
        for array, rows, places in self._by_array(chosen):
            array.read_rows(rows, vectors, places)
        return vectors

    def take_known(self, positions: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        """`take`, for a caller that has these rows' `row_checksums`: a few are then read without their chunks."""
        vectors = np.empty((len(positions), self.width), np.float32)
        for array, rows, places in self._by_array(positions):
            if len(rows) > FEW_IN_A_CHUNK * len(np.unique(rows // array.chunk_rows)):
                array.read_rows(rows, vectors, places)
                continue
            peeked = array.peek_rows(rows)
            vectors[places] = peeked
            if (differs := row_checksums(peeked) != checksums[places]).any():
                array.read_rows(rows[differs], vectors, places[differs])  # which names the damaged file
        return vectors

    def tokens(self) -> StoredTokens:
        """The rows' tokens, if this is a token view."""
        sources = [Published(version) for version in self.versions]
        storage = self.version.reservation.storage
        return StoredTokens(storage, self.view, self.width, sources, self._owners, self._positions)

    def check_pooled(self) -> None:
        """Refuse a token view, for what needs one vector for each row."""
        if not is_token_view(self.view):
            return
        key = self.version.key
        fix = f"store a pooled view with `fstore materialize --model {key.model} --input {key.input}`"
        if pooled := [view for view in self.version.views if not is_token_view(view)]:
            fix = f"name a pooled view such as {key.feature}:{pooled[0]}"
        raise InputError(
            f"{key.feature}:{self.view} has a vector for each token, so {fix}, or train on it with "
            "`fstore probe --classifier attention`."
        )

    def column(self, name: str) -> np.ndarray:
        """Each row's cell in a column of the table, as a string with "" for a blank."""
        self.dataset.column_name(name)
        cells = np.empty(len(self), object)
        for owner, places in grouped(self._owners):
            split = self.versions[owner].key.split
            cells[places] = self.dataset.column(name, split)[self.split_positions[places]]
        return cells

    def matches(self, where: "Where") -> np.ndarray:
        """Which rows meet some conditions, as `Dataset.matches` takes them."""
        found = np.empty(len(self), bool)
        for owner, places in grouped(self._owners):
            split = self.versions[owner].key.split
            found[places] = self.dataset.matches(where, split)[self.split_positions[places]]
        return found

    def read(self, columns: str | Sequence[str] = ()) -> Features:
        """Load all the vectors, and some columns of the table."""
        cells = self._cells(columns)
        if not is_token_view(self.view):
            return self._features(slice(None), self.take(slice(None)), cells)
        tokens = self.tokens()
        vectors, ids = tokens.whole()
        return replace(self._features(slice(None), vectors, cells), offsets=tokens.offsets, token_ids=ids)

    def batches(self, rows: int | None = None, columns: str | Sequence[str] = ()) -> Iterator[Features]:
        """The rows in order, a bounded number at a time."""
        if rows is not None and rows < 1:
            raise InputError(f"A batch needs at least one row, not {rows}.")
        size = rows or block_rows(self.width)
        cells = self._cells(columns)
        if is_token_view(self.view):
            for span, vectors, ids, offsets in self.tokens().batches(rows):
                yield replace(self._features(span, vectors, cells), offsets=offsets, token_ids=ids)
            return
        for number, vectors in enumerate(rebatch(self.blocks(size), size)):
            yield self._features(slice(number * size, (number + 1) * size), vectors, cells)

    def blocks(self, multiple: int = 1) -> Iterator[np.ndarray]:
        """The vectors in order, with each chunk read about once however the rows are ordered."""
        arrays = list(self._by_array(slice(None)))
        if all((np.diff(rows) >= 0).all() for _, rows, _ in arrays):
            size = multiple * max(1, block_rows(self.width) // multiple)
            spans = (slice(start, start + size) for start in range(0, len(self), size))
            return self.version.reservation.storage.map(self.take, spans, threads=1)  # a block ahead of the caller
        pieces = (piece for array, rows, places in arrays for piece in array.pieces(rows, places))
        return reorder(fetch(self.version.reservation.storage, pieces), len(self), self.width)

    def subset(self, chosen: np.ndarray) -> "Selection":
        in_split = self.split_positions[chosen]
        return replace(self, **self._columns(chosen), split_positions=in_split, _positions=self._positions[chosen])

    def with_ids(self, ids: Ids) -> "Selection":
        """The rows with these ids, in that order."""
        wanted = as_objects(map(str, [ids] if isinstance(ids, str | int) else ids))
        found = positions_of(wanted, self.ids)
        if len(missing := wanted[found < 0]):
            reasons = (version.skipped().get(missing[0]) for version in self.versions)
            hint = next((f"The first was skipped: {why}." for why in reasons if why), "Check the ids and the split.")
            raise NotFoundError(f"{self.version.key.feature} has no vector for {examples(missing)}. {hint}")
        if len(self.versions) > 1:
            first = len(self) - 1 - positions_of(wanted, self.ids[::-1])
            if len(twice := wanted[first != found]):
                raise InputError(f"Several splits have the id {examples(twice)}. Name the split.")
        return self.subset(found)

    def _by_array(self, chosen: Positions | slice) -> Iterator[tuple[Array, np.ndarray, np.ndarray]]:
        self.check_pooled()
        rows = self._positions[chosen]
        for owner, places in grouped(self._owners[chosen]):
            yield self.versions[owner].arrays[self.view], rows[places], places

    def _columns(self, chosen: np.ndarray | slice) -> dict:
        columns = {"ids": self.ids, "labels": self.labels, "groups": self.groups, "_owners": self._owners}
        return {name: None if column is None else column[chosen] for name, column in columns.items()}

    def _cells(self, columns: str | Sequence[str]) -> dict[str, np.ndarray]:
        return {name: self.column(name) for name in ([columns] if isinstance(columns, str) else columns)}

    def _features(self, chosen: slice, vectors: np.ndarray, cells: dict[str, np.ndarray]) -> Features:
        # Copies, so that a caller may shuffle them without touching the dataset's own.
        ids = for_caller(self.ids[chosen])
        labels = _for_task(self.dataset.task, self.labels[chosen])
        groups = None if self.groups is None else for_caller(self.groups[chosen])
        owners = self._owners[chosen].copy()
        digests = self.digests[chosen].copy()
        columns = {name: for_caller(column[chosen]) for name, column in cells.items()}
        return Features(ids, labels, groups, self.view, self.dataset, self.versions, owners, vectors, digests, columns)


def _for_task(task: Task, labels: np.ndarray) -> np.ndarray:
    if task == "multilabel":
        return np.fromiter(as_values(task, labels), object, len(labels))
    return as_numbers(labels) if task == "regression" else for_caller(labels)


def select(dataset: Dataset, versions: list[Version], view: str) -> Selection:
    """The table's rows that have a vector in the versions, one per split, in table order."""
    key = tuple((version.path, version.created, version.signature) for version in versions)
    columns = _joins.get(dataset, key, lambda: _joined(dataset, versions))
    return Selection(view=view, dataset=dataset, versions=tuple(versions), **columns)


def select_pooled(dataset: Dataset, parts: list[Selection]) -> Selection:
    """One feature's selections of train and of val as one, with the ids of the dataset's pooled split."""
    selection = select(dataset, [part.version for part in parts], parts[0].view)
    return replace(selection, ids=dataset.pooled_ids(selection.ids, selection.splits))


def _joined(dataset: Dataset, versions: list[Version]) -> dict[str, Any]:
    """A selection's arrays, which selections share and so can't change."""
    splits = [_joined_split(dataset, version, owner) for owner, version in enumerate(versions)]
    columns = splits[0]
    if len(splits) > 1:
        in_table = [
            dataset.table_positions(version.key.split)[split["split_positions"]]
            for version, split in zip(versions, splits, strict=True)
        ]
        order = np.argsort(np.concatenate(in_table), kind="stable")
        columns = {name: np.concatenate([split[name] for split in splits])[order] for name in columns}
    for column in columns.values():
        column.flags.writeable = False
    return {"groups": None} | columns


def _joined_split(dataset: Dataset, version: Version, owner: int) -> dict[str, np.ndarray]:
    rows = dataset.rows(version.key.split)
    same_order = not version.imported or version.dataset_version == dataset.version
    whole = same_order and version.rows == len(rows.ids) and not version.n_skipped
    in_split = np.arange(len(rows.ids))
    positions = in_split if whole else positions_of(rows.ids, version.ids())
    columns = {
        "ids": rows.ids,
        "labels": rows.labels,
        "split_positions": in_split,
        "_owners": np.full(len(positions), owner, np.int32),
        "_positions": positions,
    }
    if rows.groups is not None:
        columns["groups"] = rows.groups
    held = positions >= 0
    return columns if held.all() else {name: column[held] for name, column in columns.items()}
