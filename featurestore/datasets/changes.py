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
        changed: Rows whose label, group, split, content or kept columns changed.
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
    kept = [column for column in new.roles.kept if column in old.roles.kept]
    (old_ids, old_keys, old_cells) = _rows(old, columns, kept)
    (new_ids, new_keys, new_cells) = _rows(new, columns, kept)
    _, in_old, in_new = np.intersect1d(old_keys, new_keys, assume_unique=True, return_indices=True)
    went = np.delete(old_ids, in_old)
    came = np.delete(new_ids, in_new)
    moved = len(np.intersect1d(went, came))
    edited = int((old_cells[in_old] != new_cells[in_new]).sum())
    return Change(len(came) - moved, edited + moved, len(went) - moved)


def other_changes(old: Dataset, new: Dataset) -> list[str]:
    """What changed besides the rows, in words."""
    notes = [f"input {name} added" for name in new.inputs if name not in old.inputs]
    notes += [f"column {name} added" for name in new.roles.kept if name not in old.column_names]
    notes += [f"column {name} removed" for name in old.roles.kept if name not in new.column_names]
    if old.task != new.task:
        notes.append(f"task: {old.task} -> {new.task}")
    elif new.roles.task and not old.roles.task:
        notes.append(f"task set to {new.task}")
    for choice in ("label_case", "decimal"):
        if (value := getattr(new.roles, choice)) and value != getattr(old.roles, choice):
            notes.append(f"{choice.replace('_', ' ')} set to {value}")
    return notes


def _rows(dataset: Dataset, columns: list[str], kept: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per row, digests of its id, of its split and id, and of all the rest."""
    table = dataset.table
    ids, splits, labels, groups = (table.text_digests(name) for name in dataset.roles.SINGLE)
    cells = [table.digests(column) if column in dataset.roles.content else np.zeros_like(ids) for column in columns]
    if kept:
        cells.append(table.kept_digests(kept))
    return ids, digests.of_rows(splits, ids), digests.of_rows(labels, groups, *cells)
