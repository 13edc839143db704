"""How many rows came, changed and went between two versions."""

from dataclasses import dataclass

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.dataset import Dataset


@dataclass(frozen=True)
class Change:
    """How a dataset's rows differ from those of the version before.

    Attributes:
        added: Rows with a new id.
        changed: Rows whose label, group, split or content changed.
        removed: Rows that it no longer has.
    """

    added: int
    changed: int
    removed: int


def compare(old: Dataset | None, new: Dataset) -> Change:
    """Count the differences, matching rows by split and id. An image that only moved is no change."""
    if old is None:
        return Change(sum(new.size(split) for split in new.splits), 0, 0)
    if old.digest == new.digest:
        return Change(0, 0, 0)
    columns = sorted({*old.roles.content, *new.roles.content})
    (old_ids, old_keys, old_cells) = _rows(old, columns)
    (new_ids, new_keys, new_cells) = _rows(new, columns)
    _, in_old, in_new = np.intersect1d(old_keys, new_keys, assume_unique=True, return_indices=True)
    went = np.delete(old_ids, in_old)
    came = np.delete(new_ids, in_new)
    moved = len(np.intersect1d(went, came))
    edited = int((old_cells[in_old] != new_cells[in_new]).sum())
    return Change(len(came) - moved, edited + moved, len(went) - moved)


def _rows(dataset: Dataset, columns: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per row, digests of its id, of its split and id, and of all the rest."""
    table = dataset.table
    ids, splits, labels, groups = (table.text_digests(name) for name in dataset.roles.SINGLE)
    cells = [table.digests(column) if column in dataset.roles.content else np.zeros_like(ids) for column in columns]
    return ids, digests.of_rows(splits, ids), digests.of_rows(labels, groups, *cells)
