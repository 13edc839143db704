"""Rows with a missing cell: refuse a table of nothing else, and skip them where a published dataset does."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.datasets.cells import is_url
from featurestore.datasets.images.decoding import looks_like_image
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize
from featurestore.errors import InputError, warn


def check_usable(table: Table, roles: Roles) -> None:
    """Refuse a table with no image or no cell at hand, and warn of images that are missing."""
    any_image = any((table.digests(column) != b"").any() for column in roles.image)
    for column in roles.image:
        missing: pa.Array = table.column(f"path:{column}").filter(table.digests(column) == b"").drop_null()
        if not len(missing):
            continue
        example = missing[0].as_py()
        problem = "not downloaded" if is_url(example) else "missing"
        if any_image:
            warn(f"{len(missing):,} of the images in {column!r} are {problem}, such as {example!r}.")
            continue
        fix = (
            "Fetch them with --download"
            if is_url(example)
            else "Give --image-folder DIR, a folder here that holds them: they are found by the ends of their paths"
        )
        raise InputError(
            f"Every image in {column!r} is {problem}, such as {example!r}.\n{fix}. --image '' uses text alone."
        )
    if not any((table.digests(column) != b"").any() for column in roles.content):
        raise InputError(
            f"No usable rows: {', '.join(roles.content)} is empty in all. Name columns with --text or --image."
        )


def complete_rows(table: Table, roles: Roles) -> tuple[Table, list[dict[str, Any]]]:
    """The rows that have every text and image, and how many didn't, by split, label and first reason."""
    complete = np.ones(len(table), bool)
    counts = Counter[tuple[str, str, str]]()
    for column in roles.content:
        present = _readable(table, column) if column in roles.image else table.digests(column) != b""
        incomplete = np.flatnonzero(complete & ~present)
        splits, labels = (table.take(name, incomplete) for name in ("split", "label"))
        counts.update((split, label, f"no {column}") for split, label in zip(splits, labels, strict=True))
        complete &= present
    if not complete.any():
        raise InputError(f"No usable rows: none has all of {', '.join(roles.content)}. Check the folder's layout.")
    if not complete.all():
        warn(f"{(~complete).sum():,} rows lack a text or an image, and are skipped.")
    skipped = [
        {"split": split, "label": label, "reason": reason, "rows": rows}
        for (split, label, reason), rows in sorted(counts.items())
    ]
    return table.keeping(complete), skipped


def _readable(table: Table, column: str) -> np.ndarray:
    """Whether each row's file starts as an image does. A dead link is often a web page under an image's name."""
    paths, codes = factorize(table.column(f"path:{column}"))
    images = np.array([bool(path) and (is_url(path) or looks_like_image(path)) for path in paths])
    return (table.digests(column) != b"") & images[codes]
