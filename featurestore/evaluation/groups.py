"""Which scored rows count as one draw: those that the split kept together."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from featurestore.datasets import digests, vocabulary
from featurestore.datasets.dataset import Dataset
from featurestore.datasets.splits.groups import find_groups
from featurestore.util.arrays.joins import linked, positions_of
from featurestore.util.names import parts_of

FOLDS = 5
CATEGORY_RATE = 0.25  # a value that train has at this share of its rate in the scored split, or more, is a category
FEW_GROUPS = 6  # with fewer, not even a win in every group reaches p < 0.05

_fold_groups: WeakKeyDictionary[Dataset, dict[str, np.ndarray]] = WeakKeyDictionary()  # by split


def groups_of(dataset: Dataset, split: str, positions: np.ndarray) -> np.ndarray | None:
    """A group number for some rows of a split, or None if each stands alone. It depends on the table alone.

    Rows are linked by a `--group`, by equal content, or by any text or image but a category, such as a source.
    """
    held_out = "train" not in parts_of(split) and "train" in dataset.splits
    groups = (_linked_rows(dataset, split) if held_out else fold_groups(dataset, split))[positions]
    return groups if np.bincount(groups).max() > 1 else None


def fold_groups(dataset: Dataset, split: str) -> np.ndarray:
    """A number for each set of rows that cross-validation keeps in one fold."""
    known = _fold_groups.setdefault(dataset, {})
    if split not in known:
        cells = {name: dataset.cell_digests(name, split) for name in dataset.roles.content}
        cells = cells or {"id": digests.of_texts(dataset.rows(split).ids.tolist())}
        main = {*dataset.image_columns, *vocabulary.TEXT}
        known[split] = find_groups(_named_groups(dataset, split), cells, main, 1 / FOLDS)
    return known[split]


def row_contents(dataset: Dataset, split: str, columns: Sequence[str]) -> np.ndarray:
    """A digest of each row's cells in some columns. It is blank if they all are."""
    cells = [dataset.cell_digests(column, split) for column in columns]
    if not cells:
        return np.zeros(dataset.size(split), "S16")
    return np.where(np.logical_or.reduce([each != b"" for each in cells]), digests.of_rows(*cells), b"")


def _linked_rows(dataset: Dataset, split: str) -> np.ndarray:
    columns = dataset.roles.content
    keys = [_named_groups(dataset, split), row_contents(dataset, split, columns)]
    if not columns:
        return linked(*keys)
    cells = np.stack([dataset.cell_digests(column, split) for column in columns])
    cells[_categories(dataset, cells)] = b""
    return linked(cells, *keys)


def _categories(dataset: Dataset, cells: np.ndarray) -> np.ndarray:
    """Which cells hold a value that is about as common in train. New rows would bring it again, so it is no draw."""
    values, places, counts = np.unique(cells, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero((counts > 1) & (values != b""))
    in_train = np.zeros(len(values))
    for column in dataset.roles.content if len(repeated) else ():
        found = positions_of(dataset.cell_digests(column, "train"), values[repeated])
        in_train += np.bincount(repeated[found[found >= 0]], minlength=len(values))
    common = in_train / dataset.size("train") >= CATEGORY_RATE * counts / cells.shape[1]
    return common[places].reshape(cells.shape)


def _named_groups(dataset: Dataset, split: str) -> np.ndarray:
    names = dataset.rows(split).groups
    return np.zeros(dataset.size(split), "S16") if names is None else digests.of_texts(names.tolist())
