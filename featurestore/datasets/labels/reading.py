"""Turn a table's column into labels. `dataset add` and `Dataset.with_target` share this."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from featurestore.datasets import limits
from featurestore.datasets.labels.cells import BadLabel
from featurestore.datasets.labels.detect import find_task
from featurestore.datasets.labels.numbers import number_labels
from featurestore.datasets.labels.sets import names_of
from featurestore.datasets.labels.spelling import Earlier, one_spelling
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize, value_counts
from featurestore.datasets.tasks import Task, as_sets, join_set
from featurestore.errors import InputError, warn


def with_labels(table: Table, roles: Roles, earlier: Earlier, place: Callable[[int], str]) -> Table:
    """The table with the cells in its column `label` written as labels of the roles' task. `place` names a row."""
    cells, codes = factorize(table.column("label"))
    try:
        if roles.task == "regression":
            labels = number_labels(cells, roles.label or "label", roles.decimal)
        elif roles.task == "multilabel":
            labels = _set_labels(table, cells, roles, earlier)
        else:
            _check_lengths({cell: [cell] for cell in cells})
            labels = one_spelling(_counts_by_split(table), roles.label_case, earlier)
    except BadLabel as error:
        row = int(np.argmax(codes == cells.index(error.cell)))
        raise InputError(f"{place(row)}: the label {error.cell[:60]!r} {error.problem}.") from None
    written = [labels[cell] for cell in cells]
    return table if written == cells else table.replacing({"label": pa.array(written, pa.string()).take(codes)})


def with_task(table: Table, roles: Roles) -> Roles:
    """The roles with the task that the table's labels pose, unless they have one."""
    if roles.task:
        return roles
    task = find_task(value_counts(table.column("label")), roles.label or "label", roles.decimal)
    return roles if task == "classes" else replace(roles, task=task)


def as_typed(task: Task, labels: Iterable[str]) -> list[str]:
    """Labels as a person would type them, so that they can be read for another task."""
    if task == "regression":
        return [label.removesuffix(".0") for label in labels]
    if task == "multilabel":
        given = list(labels)
        return ["|".join(names) or label for label, names in zip(given, as_sets(given), strict=True)]
    return list(labels)


def _set_labels(table: Table, cells: list[str], roles: Roles, earlier: Earlier) -> dict[str, str]:
    # A few appended rows may not show which separator the table uses.
    names = names_of(cells, earlier.classes if earlier.counts else ())
    _check_lengths(names)
    by_split = []
    blanks = 0
    for counts in _counts_by_split(table):
        uses = Counter[str]()
        for cell, count in counts.items():
            uses.update(dict.fromkeys(names.get(cell, ()), count))
        by_split.append(uses)
        blanks += counts.get("", 0) if uses else 0
    if blanks and not any(cell.startswith("[") for cell in cells):
        warn(f"{blanks:,} rows have a blank {roles.label!r}, so they are unlabelled. Write [] where no label applies.")
    spelling = one_spelling(by_split, roles.label_case, earlier)
    return {"": ""} | {cell: join_set(spelling[name] for name in each) for cell, each in names.items()}


def _counts_by_split(table: Table) -> list[dict[str, int]]:
    splits, codes = factorize(table.column("split"))
    return [value_counts(table.column("label").filter(codes == code)) for code in range(len(splits))]


def _check_lengths(names: dict[str, list[str]]) -> None:
    for cell, each in names.items():
        if any(len(name) > limits.LABEL_CHARACTERS for name in each):
            raise BadLabel(cell, f"is over the limit of {limits.LABEL_CHARACTERS} characters. Name another column")
