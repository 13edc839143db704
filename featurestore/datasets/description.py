"""The small JSON document that stands for a table, so that most questions are answered without its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize
from featurestore.datasets.tasks import Task, as_numbers, as_sets, strata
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
    counted_as = _counted_as(roles.task, labels, label_codes)
    ids = table.text_digests("id")

    def describe_split(split: str) -> dict[str, Any]:
        rows = np.flatnonzero(split_codes == splits.index(split))
        counts = Counter[str]()
        for code, count in zip(*np.unique(label_codes[rows], return_counts=True), strict=True):
            for name in counted_as[code]:
                counts[name] += int(count)
        return {
            "name": split,
            "rows": len(rows),
            "labels": dict(sorted(counts.items())),
            "inputs": {name: _describe_input(table, roles, columns, rows, ids) for name, columns in inputs.items()},
        }

    others = [table.text_digests(name) for name in ("split", "label", "group")]
    paths = [table.text_digests(f"path:{column}") for column in roles.image]
    contents = [table.digests(column) for column in roles.content]
    kept = [table.kept_digests(roles.kept)] if roles.kept else []
    return roles.describe() | {
        "inputs": [{"name": name, "columns": list(columns)} for name, columns in inputs.items()],
        "classes": _classes(roles.task, labels),
        "grouped": bool((others[-1] != b"").any()),
        "splits": [describe_split(split) for split in in_split_order(splits)],
        "origin": origin,
        "left_out": left_out,
        "rows_digest": digests.summary(ids, *others, *paths, *contents, *kept),
    }


def _classes(task: Task | None, labels: list[str]) -> list[str]:
    if task == "multilabel":
        return sorted({name for names in as_sets(labels) for name in names})
    return [] if task == "regression" else sorted(filter(None, labels))


def _counted_as(task: Task | None, labels: list[str], codes: np.ndarray) -> list[tuple[str, ...]]:
    """What each distinct label counts toward: itself, each name in its set, or the range that holds its number."""
    if task == "multilabel":
        return [names or (label,) for label, names in zip(labels, as_sets(labels), strict=True)]
    if task != "regression":
        return [(label,) for label in labels]
    numbers = as_numbers(labels)
    bins = np.empty(len(labels), np.int64)
    bins[codes] = strata(task, np.array(labels, object)[codes])
    names = {each: _range(numbers[bins == each]) for each in range(bins.max() + 1)}
    return [(names.get(each, ""),) for each in bins.tolist()]


def _range(numbers: np.ndarray) -> str:
    ends = dict.fromkeys(f"{end:.7g}" for end in (numbers.min(), numbers.max()))
    return " to ".join(ends)


def _describe_input(
    table: Table, roles: Roles, columns: Sequence[str], rows: np.ndarray, ids: np.ndarray
) -> dict[str, Any]:
    usable = rows[np.logical_and.reduce([table.digests(column)[rows] != b"" for column in columns])]
    kinds = [roles.kind(column) for column in columns]
    contents = digests.of_contents(kinds, [table.digests(column)[usable] for column in columns])
    return {"rows": len(usable), "signature": digests.summary(ids[usable], contents)}
