"""The task and the labels of a table that is being added, in the light of its last version."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.identity import place_of
from featurestore.datasets.labels.detect import AmbiguousTask
from featurestore.datasets.labels.reading import as_typed, with_labels, with_task
from featurestore.datasets.labels.sets import indicated
from featurestore.datasets.labels.spelling import Earlier
from featurestore.datasets.readers.source import Source
from featurestore.datasets.roles import Roles
from featurestore.datasets.splits.placements import Placements
from featurestore.datasets.table import Table, value_counts
from featurestore.errors import DamagedError, InputError, warn


def labelled(
    table: Table, roles: Roles, sources: Sequence[Source], previous: Dataset | None, append: bool
) -> tuple[Table, Roles]:
    """The table with its labels, and the roles with their task. `roles` come with the user's choices, if any."""
    if previous:
        roles = _with_earlier_choices(roles, previous, append)
    if previous and not any(map(previous.labelled, previous.splits)):
        previous = None
    if previous and append and (roles.task or "classes") != previous.task:
        raise InputError(f"--append keeps the task, which is {previous.task}. To change it, add the whole table.")
    if roles.indicators:
        table, roles = _from_indicators(table, roles, sources, previous if append else None)
    elif previous and (append or previous.roles.label == roles.label):
        roles = _with_task_after(table, roles, previous, append)
    else:
        roles = with_task(table, roles)
    earlier = Earlier()
    if previous and previous.task == (roles.task or "classes"):
        counts = [previous.label_counts(split) for split in previous.splits] if append else []
        earlier = Earlier(previous.classes, counts, partial(_labels_then, table, roles, previous))
    return with_labels(table, roles, earlier, partial(place_of, sources)), roles


def _with_earlier_choices(roles: Roles, previous: Dataset, append: bool) -> Roles:
    before = previous.roles
    same_labels = append or (before.label_columns == roles.label_columns)
    return replace(
        roles,
        task=roles.task or (before.task if same_labels else None),
        label_case=roles.label_case or before.label_case,
        decimal=roles.decimal or before.decimal,
    )


def _with_task_after(table: Table, roles: Roles, previous: Dataset, append: bool) -> Roles:
    """The roles for a column that was read before. If that was as classes, they stay so unless they clearly aren't."""
    if roles.task:
        return roles
    try:
        found = with_task(table, roles)
    except AmbiguousTask:
        return roles
    if not found.task:
        return roles
    if not append:
        warn(f"The task was classes, and is now {found.task}. To keep it, give --task 'classes'.")
        return found
    if value_counts(table.column("label")).keys() - {"", *previous.classes}:
        warn(f"The new labels look like {found.task}, but --append keeps classes. Add the whole table to change that.")
    return roles


def _from_indicators(
    table: Table, roles: Roles, sources: Sequence[Source], base: Dataset | None
) -> tuple[Table, Roles]:
    if roles.task == "regression":
        raise InputError("A regression has one label column. Name it with --label, and the others later with --target.")
    # A slug spells letters outside ASCII as codes.
    typed = {column: name.strip() for source in sources for column, name in source.typed.items() if not name.isascii()}
    sets, one_each = indicated(table, {column: typed.get(column, column) for column in roles.indicators})
    if not (roles.task or base or (one_each and any(sets))):
        roles = replace(roles, task="multilabel")
    if roles.task == "multilabel":
        return table.replacing({"label": sets}), roles
    if not one_each:
        raise InputError("Classes need exactly one 1 in each row. Add the whole table with --task 'multilabel'.")
    return table.replacing({"label": as_typed("multilabel", sets)}), roles


def _labels_then(table: Table, roles: Roles, previous: Dataset) -> set[tuple[str, str]]:
    """For the rows that the last version had, the label as it is typed now and as it was stored then."""
    with suppress(DamagedError):
        old_rows = Placements.of(table, roles).positions_in(Placements.of(previous.table, previous.roles))
        known = np.flatnonzero(old_rows >= 0)
        now = table.column("label").take(known).to_pylist()
        then = previous.table.column("label").take(old_rows[known]).to_pylist()
        return set(zip(now, then, strict=True))
    return set()
