"""Where a table's images are, and what is there now."""

import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from featurestore.datasets import digests
from featurestore.datasets.cells import is_s3, is_url
from featurestore.datasets.images.files import file_digests
from featurestore.datasets.images.s3 import object_digests
from featurestore.datasets.table import Table, factorize
from featurestore.errors import InputError


def image_location(cell: str, folder: str) -> str:
    """An image cell as an absolute path or a URL."""
    if is_url(cell) or is_s3(cell):
        return cell
    # os.path rather than pathlib, which takes several times as long over a million rows.
    path = os.path.join(folder, os.path.expanduser(cell))  # noqa: PTH111, PTH118
    if "\\" in cell and not os.path.exists(path):  # noqa: PTH110
        path = path.replace("\\", "/")
    return os.path.realpath(path) if ".." in cell else os.path.normpath(path)


def fresh_digests(table: Table, columns: Sequence[str], rehash: bool = False) -> Table:
    """The table with its image files' present digests; the same object if none differs."""
    if not columns:
        return table
    paths = [table.column(f"path:{column}") for column in columns]
    locations, codes = factorize(pa.concat_arrays(paths))
    found = _digests_at(locations, rehash)
    embedded = np.array([location is None or is_url(location) for location in locations], bool)
    changed = {}
    for column, column_codes in zip(columns, codes.reshape(len(columns), -1), strict=True):
        now = np.where(embedded[column_codes], table.digests(column), found[column_codes])
        if (now != table.digests(column)).any():
            changed[f"digest:{column}"] = now
    return table.replacing(changed) if changed else table


def changed_digests(table: Table, columns: Sequence[str], rehash: bool) -> tuple[Table, dict[str, np.ndarray]]:
    """The table with the digests of the files that have changed, and by column the rows whose files have vanished."""
    fresh = fresh_digests(table, columns, rehash)
    changed = {}
    missing = {}
    for column in columns:
        before = table.digests(column)
        now = fresh.digests(column)
        vanished = (before != b"") & (now == b"")
        if vanished.any():
            missing[column] = vanished
        if ((now != before) & ~vanished).any():
            changed[f"digest:{column}"] = np.where(vanished, before, now)
    return table.replacing(changed) if changed else table, missing


def check_not_moved(name: str, before: Table, now: Table, columns: Sequence[str]) -> None:
    """Refuse to record that a whole column's images are missing, which would make all its vectors stale."""
    for column in columns:
        if (before.digests(column) != b"").any() and (now.digests(column) == b"").all():
            example = now.column(f"path:{column}").drop_null()[0].as_py()
            raise InputError(
                f"Every image of {column!r} is missing, such as {example!r}. If the folder moved, run "
                f"`fstore dataset add {name}` on the table in its new place: nothing will be recomputed."
            )


def _digests_at(locations: Sequence[str | None], rehash: bool) -> np.ndarray:
    files: list[int] = []
    objects: list[int] = []
    for index, location in enumerate(locations):
        if location and (location[0] == "/" or not is_url(location)):
            (objects if is_s3(location) else files).append(index)
    found = np.zeros(len(locations), "S16")
    for indices, digests_of in ((files, file_digests), (objects, object_digests)):
        found[indices] = digests.as_array(digests_of([str(locations[index]) for index in indices], rehash))
    return found
