"""Reading a table to be labelled, in the terms of the dataset that a run learnt from."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from featurestore.datasets import Dataset, read_dataset, readers
from featurestore.datasets.readers.source import ReadOptions
from featurestore.datasets.vocabulary import KNOWN
from featurestore.errors import InputError, warn
from featurestore.util.names import split_name

ONLY_SPLIT = "new"


class Like(NamedTuple):
    """What a new table takes from the dataset."""

    name: str
    image_columns: Sequence[str]
    id_column: str | None

    @classmethod
    def of(cls, dataset: Dataset) -> "Like":
        return cls(dataset.name, dataset.image_columns, dataset.roles.id)


def read_new_table(
    source: str | os.PathLike[str],
    like: Like,
    columns: Sequence[str],
    split: str | None,
    options: dict[str, Any],
    cells: Sequence[str] = (),
) -> tuple[Dataset, str]:
    """The table, which is not stored, and the split of it to label. `options` are those of `read_dataset`.

    `columns` are shown to a model, and `cells` are read as they are, as in `table:COL`.
    """
    # A table needs some content.
    texts = [column for column in columns if column not in like.image_columns] if columns else cells
    roles: dict[str, Any] = {
        "text": texts or "",
        "image": [column for column in columns if column in like.image_columns] or "",
    }
    if options.get("format") in readers.PUBLISHED:
        table = read_dataset(like.name, source, **roles | options)
        split = split_name(split or "test")
        skipped = sum(entry["rows"] for entry in table.left_out if entry["split"] == split)
        if skipped:
            warn(f"{skipped:,} rows of {split} lack a text or an image, and its reader skips them.")
        return table, split
    if split:
        raise InputError("Every row of a new table is labelled. Leave out --split, or the table.")
    header = _header(source, {like.id_column or "id", *columns, *cells}, options) if like.id_column or cells else []
    if missing := [column for column in cells if column not in header]:
        raise InputError(
            f"The run reads table:{missing[0]}, and the new table has no such column. Add it, blank if unknown."
        )
    if like.id_column in header:
        roles["id"] = like.id_column
    roles |= dict.fromkeys(("split", "label", "group"), "")
    return read_dataset(like.name, {ONLY_SPLIT: source}, keep_empty_rows=True, **roles | options), ONLY_SPLIT


def _header(source: str | os.PathLike[str], expected: set[str], options: dict[str, Any]) -> list[str]:
    reading = {each.name: options[each.name] for each in fields(ReadOptions) if each.name in options}
    _, path = readers.located(source, options.get("format"))[0]
    return readers.open_source(
        path, None, options.get("format"), ReadOptions(**reading, expected=KNOWN | expected)
    ).columns
