"""The automatic split, and samples. Both are seeded by the rows' ids, so the order of the rows doesn't matter."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from featurestore.datasets import digests, tasks, vocabulary
from featurestore.datasets.roles import Roles
from featurestore.datasets.splits.coverage import warn_of_unscored, with_classes_in_train
from featurestore.datasets.splits.groups import find_groups
from featurestore.datasets.splits.placements import Placements
from featurestore.datasets.splits.stratify import SHARES, TRAIN, UNSET, stratified
from featurestore.datasets.table import Table, factorize
from featurestore.errors import DamagedError, warn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    """What earlier versions say about a table's splits."""

    placements: Placements | None = None
    last_rows: int = 0  # the first so many placements are the last version's
    last_group: str | None = None
    automatic: bool | None = True  # as `Dataset.automatic_split`
    damaged: str | None = None  # a damaged version that may have placed other rows
    read_rows: int | None = None  # the size of the table that the last version is a sample of


def with_splits(table: Table, roles: Roles, history: History) -> tuple[Table, bool | None]:
    """Give each row that has no split one: stratified, with linked rows together and old rows where they were.

    An old row moves only when a change links it to a row of another split. Also returns whether the split is automatic.
    """
    given, codes = factorize(table.column("split"))
    automatic = history.automatic
    if "" not in given:
        return table, automatic
    earlier = history.placements
    names = [*SHARES, *sorted({*given, *(factorize(earlier.splits)[0] if earlier else ())} - {*SHARES, ""})]
    splits = _renumbered(given, codes, names)
    unsplit = splits == UNSET
    rows = Placements.of(table, roles)
    changed = np.ones(len(table), bool)
    if earlier:
        old_rows = rows.positions_in(earlier)
        splits = np.where(unsplit & (old_rows >= 0), _renumbered(*factorize(earlier.splits), names)[old_rows], splits)
        changed = ~rows.same_as(earlier, old_rows) | (old_rows >= history.last_rows)
        if 2 * (old_rows >= 0).sum() < min(history.last_rows, len(table)):
            automatic = True  # another table under the old name
    if roles.group != history.last_group and (count := _divided_groups(rows.groups, splits, unsplit)):
        warn(f"{count:,} groups of {roles.group!r} were in several splits, so the rows are divided again.")
        return with_splits(table, roles, History())
    new = splits == UNSET
    if history.damaged and new.any():
        raise DamagedError(
            f"{history.damaged} is damaged, so the split that {new.sum():,} rows may have had is lost.\nRestore it "
            "from a copy, give the rows a split column, or divide the table anew, with --resplit or under a new name."
        )
    if changed.any():
        # Appended rows come with the old ones' splits filled in, and those that the user gave must stay.
        movable = (splits < len(SHARES)) & (automatic is not False) & (unsplit | bool(automatic))
        splits, groups = _with_linked_rows(splits, rows.before(earlier), roles, names, changed, movable)
        if automatic is False:
            splits[splits == UNSET] = TRAIN
        elif (splits == UNSET).any():
            splits = _placed(table, roles, splits, groups, _priorities(rows.ids))
    if new.any():
        log.info("%s rows had no split, and went to %s.", f"{new.sum():,}", _shares(splits[new], names))
    if count := _divided_groups(rows.groups, splits, unsplit):
        warn(f"{count:,} groups are in several splits, which inflates scores. Add the whole table with --resplit.")
    return table.replacing({"split": pa.array(names).take(splits)}), automatic


def _placed(table: Table, roles: Roles, splits: np.ndarray, groups: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    """The splits with every unplaced group in train, val or test."""
    placed = stratified(splits, groups, _label_codes(table, roles), priorities)
    if roles.task not in (None, "classes"):
        return placed
    labels = table.strings("label")
    classes = tasks.strata("classes", labels)
    placed = with_classes_in_train(placed, splits == UNSET, groups, classes)
    warn_of_unscored(placed, groups, classes, sorted(set(labels) - {""}), roles.group)
    return placed


def sampled(table: Table, roles: Roles, size: int, history: History, spared: int = 0) -> Table:
    """The first `spared` rows, and `size` of the others: each split and label in proportion, and none left empty."""
    splits, ids = map(table.text_digests, ("split", "id"))
    labels = _stratum_digests(table, roles)
    if history.placements and history.last_rows == size and history.read_rows in (None, len(table)) and not spared:
        # The rows outside the last sample have been divided again, so drawing again could give other rows.
        last = digests.of_rows(history.placements.split_keys()[:size], history.placements.ids[:size])
        same = np.isin(digests.of_rows(splits, ids), last)
        if same.sum() == size:
            return table.keeping(same)
    strata = np.unique(digests.of_rows(splits, labels)[spared:], return_inverse=True)[1]
    priorities = _priorities(ids[spared:])
    order = np.lexsort((strata, priorities, _turns(strata, priorities)))
    if strata.max(initial=0) >= size:
        # There is no room for every class in every split, so at least the splits are in proportion.
        by_split = np.unique(splits[spared:], return_inverse=True)[1]
        order = np.lexsort((priorities, _turns(by_split, np.argsort(order))))
    wanted = np.arange(len(table)) < spared
    wanted[spared + order[:size]] = True
    return table.keeping(wanted)


def _turns(strata: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    """How far through its stratum each row stands in the order of `priorities`, from 0 for the first to nearly 1."""
    sizes = np.bincount(strata)
    ranks = np.empty(len(strata))
    ranks[np.lexsort((priorities, strata))] = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.where(ranks == 0, 0, (ranks + 0.5) / sizes[strata])


def _priorities(ids: np.ndarray) -> np.ndarray:
    """A number per row that looks random and never changes."""
    return np.ascontiguousarray(ids).view("<u8")[::2]


def _renumbered(values: Sequence[str], codes: np.ndarray, names: list[str]) -> np.ndarray:
    return np.array([names.index(value) if value else UNSET for value in values])[codes]


def _stratum_digests(table: Table, roles: Roles) -> np.ndarray:
    """A digest of each row's stratum, which for classes is its label."""
    if not roles.task or roles.task == "classes":
        return table.text_digests("label")
    found, codes = np.unique(tasks.strata(roles.task, table.strings("label")), return_inverse=True)
    return digests.of_texts(map(str, found))[codes]


def _label_codes(table: Table, roles: Roles) -> np.ndarray:
    """Each row's stratum as a number that doesn't depend on the order of the rows."""
    return np.unique(_stratum_digests(table, roles), return_inverse=True)[1]


def _shares(splits: np.ndarray, names: list[str]) -> str:
    counts = np.bincount(splits).tolist()
    return ", ".join(
        f"{names[split]} {count:,} ({count / len(splits):.0%})" for split, count in enumerate(counts) if count
    )


def _with_linked_rows(
    splits: np.ndarray, ever: Placements, roles: Roles, names: list[str], changed: np.ndarray, movable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The table's splits, with each row in its group's split or else unset, and each row's group.

    `ever` starts with the table's rows. Those that have left it link rows too, since they may come back.
    """
    ever_groups = find_groups(ever.groups, ever.cells, {*roles.image, *vocabulary.TEXT}, min(SHARES.values()))
    groups = ever_groups[: len(splits)]
    touched = np.isin(groups, groups[changed])
    divided = touched & _divided(splits, groups)
    # A changed row goes to the rows that it is now linked to. If those are divided too, the group is placed anew.
    result = np.where(divided & movable & changed, UNSET, splits)
    result[divided & movable & _divided(result, groups)] = UNSET
    result = _joined(result, groups)
    missing = _renumbered(*factorize(ever.splits), names)[len(splits) :]
    with_missing = _joined(np.concatenate([result, missing]), ever_groups)[: len(splits)]
    result = np.where(divided, result, with_missing)
    if count := int((changed & _divided(result, groups)).sum()):
        warn(
            f"{count:,} new or changed rows share content with rows of several splits, which stay as they were given. "
            "`fstore audit` shows the overlap."
        )
    return result, groups


def _joined(splits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The splits with each unset row where its group is; in the first of its splits, if there are several."""
    placed = splits != UNSET
    none = np.iinfo(splits.dtype).max
    first = np.full(groups.max() + 1, none)
    np.minimum.at(first, groups[placed], splits[placed])
    return np.where(placed | (first[groups] == none), splits, first[groups])


def _divided(splits: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whether each row's group has rows in more than one of train, val and test."""
    present = [np.bincount(groups, splits == split) > 0 for split in range(len(SHARES))]
    return np.sum(present, axis=0)[groups] > 1


def _divided_groups(groups: np.ndarray, splits: np.ndarray, among: np.ndarray) -> int:
    """How many groups of some rows are in more than one of train, val and test."""
    rows = among & (groups != b"")
    if not rows.any():
        return 0
    codes = np.unique(groups[rows], return_inverse=True)[1]
    return len(np.unique(codes[_divided(splits[rows], codes)]))
