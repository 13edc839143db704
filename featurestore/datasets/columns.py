"""The user's columns by name: where each is stored, which rows match --where, and labels from another column."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore.datasets import digests
from featurestore.datasets.labels import numbers
from featurestore.datasets.labels.reading import as_typed, with_labels, with_task
from featurestore.datasets.labels.spelling import Earlier, folded
from featurestore.datasets.readers.values import as_text
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize
from featurestore.datasets.tasks import Task, as_sets
from featurestore.errors import InputError, NotFoundError, suggest
from featurestore.util.names import usual_split

Where = str | Sequence[str] | Mapping[str, Any]
_SUGGESTED_AMONG = 5000  # values; finding the nearest of more takes seconds


def conditions(where: Where | None) -> list[tuple[str, str]]:
    """The pairs of a column and a value in "COL=VALUE", in several of those, or in {COL: value or values}."""
    pairs = []
    if isinstance(where, Mapping):
        for column, given in where.items():
            values = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
            if not values:
                raise InputError(f"--where has no value for {column!r}. Give one or more.")
            pairs += [(column, as_text(value).strip()) for value in values]
        return pairs
    if where is None:
        return []
    for condition in where if isinstance(where, Iterable) and not isinstance(where, str) else [where]:
        if not isinstance(condition, str):
            raise InputError("--where takes conditions, and no mask of rows. Write one as --where 'COLUMN=VALUE'.")
        column, equals, value = condition.partition("=")
        if not equals or not column.strip() or column.endswith(("!", "<", ">")):
            raise InputError(f"{condition!r} is no condition. Write it as --where 'COLUMN=VALUE'.")
        pairs.append((column.strip(), value.strip()))
    return pairs


def matching(table: Table, roles: Roles, column: str, stored: str, wanted: Sequence[str]) -> np.ndarray:
    """Whether each row of the table has one of the wanted values. A value that no row has is taken for a slip."""
    cells, codes = factorize(table.read(stored))
    holds = [(cell.strip(),) for cell in cells]
    if stored == "label" and roles.task == "multilabel":
        holds = [(cell, *names) for cell, names in zip(cells, as_sets(cells), strict=True)]
    known = dict.fromkeys(value for values in holds for value in values)
    found = set()
    for value in wanted:
        if not (spellings := _spellings(value, known, stored)):
            hint = suggest(value, [each[:80] for each in list(known)[:_SUGGESTED_AMONG] if each])
            raise NotFoundError(f"No row has {value!r} in the column {column!r}. {hint}")
        found.update(spellings)
    return np.array([not found.isdisjoint(values) for values in holds], bool)[codes]


def _spellings(value: str, known: Mapping[str, None], stored: str) -> list[str]:
    """The cells that a value stands for: itself or else, failing that, the same word or the same number."""
    if stored == "split":
        value = usual_split(value) or value
    if stored == "group":
        value = digests.shortened(value)
    if value in known or not value:
        return [value]
    if same := [cell for cell in known if folded(cell) == folded(value)]:
        return same
    number = _number(value)
    return [] if number is None or stored == "id" else [cell for cell in known if _number(cell) == number]


def _number(cell: str) -> float | None:
    number = numbers.parse(cell)
    return number.value(number.marks[0]) if number else None


def retargeted(table: Table, roles: Roles, column: str, stored: str, task: Task | None) -> tuple[Table, Roles]:
    """The table and roles with labels from a column, which is stored under `stored`."""
    cells = [cell.strip() for cell in table.read(stored).to_pylist()]
    if stored == "label":
        cells = as_typed(roles.task or "classes", cells)
        # Numbers that were read before are written with a point.
        roles = replace(roles, task=task, decimal="point" if roles.task == "regression" else roles.decimal)
    else:
        roles = replace(roles, label=column, indicators=(), task=task)
    table = table.replacing({"label": cells})
    if not any(cells):
        raise InputError(f"The column {column!r} is empty, so it can't be the target. Choose another.")

    def place(row: int) -> str:
        return f"The column {column!r}, at the id {table.column('id')[row].as_py()!r}"

    roles = with_task(table, roles)
    try:
        return with_labels(table, roles, Earlier(), place), roles
    except InputError as error:
        if "--decimal" in error.args[0] or "--label-case" in error.args[0]:
            raise InputError(f"{error.args[0]} Add the dataset again with that option.") from None
        raise
