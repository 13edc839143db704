"""The small JSON document that stands for a table, so that most questions are answered without its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize
from featurestore.util.names import in_split_order


def describe(
    table: Table,
    roles: Roles,
    inputs: Mapping[str, Sequence[str]],
    left_out: list[dict[str, Any]],
    origin: dict[str, Any],
) -> dict[str, Any]:
    splits, split_codes = factorize(table.column("split"))
    labels, label_codes = factorize(table.column("label"))
    ids = table.text_digests("id")

    def describe_split(split: str) -> dict[str, Any]:
        rows = np.flatnonzero(split_codes == splits.index(split))
        counts = np.bincount(label_codes[rows], minlength=len(labels)).tolist()
        return {
            "name": split,
            "rows": len(rows),
            "labels": {label: count for label, count in sorted(zip(labels, counts, strict=True)) if count},
            "inputs": {name: _describe_input(table, roles, columns, rows, ids) for name, columns in inputs.items()},
        }

    others = [table.text_digests(name) for name in ("split", "label", "group")]
    paths = [table.text_digests(f"path:{column}") for column in roles.image]
    return {
        "roles": asdict(roles) | {"text": list(roles.text), "image": list(roles.image)},
        "inputs": [{"name": name, "columns": list(columns)} for name, columns in inputs.items()],
        "classes": sorted(filter(None, labels)),
        "grouped": bool((others[-1] != b"").any()),
        "splits": [describe_split(split) for split in in_split_order(splits)],
        "origin": origin,
        "left_out": left_out,
        "rows_digest": digests.summary(ids, *others, *paths, *(table.digests(column) for column in roles.content)),
    }


def _describe_input(
    table: Table, roles: Roles, columns: Sequence[str], rows: np.ndarray, ids: np.ndarray
) -> dict[str, Any]:
    usable = rows[np.logical_and.reduce([table.digests(column)[rows] != b"" for column in columns])]
    kinds = [roles.kind(column) for column in columns]
    contents = digests.of_contents(kinds, [table.digests(column)[usable] for column in columns])
    return {"rows": len(usable), "signature": digests.summary(ids[usable], contents)}
