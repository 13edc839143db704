"""The automatic split, and samples. Both are seeded by the rows' ids, so the order of the rows doesn't matter."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from . import digests, vocabulary
from .dataset import Dataset
from .families import find_families
from .identity import cell_keys, lookup
from .roles import Roles
from .table import Table, factorize

log = logging.getLogger(__name__)

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
_UNSET = -1


def with_splits(table: Table, roles: Roles, previous: Dataset | None) -> Table:
    """Give each row that has no split one: stratified, with related rows together and old rows where they were."""
    given, codes = factorize(table.column("split"))
    if "" not in given:
        return table
    names = [*SHARES, *sorted({*given, *(previous.splits if previous else ())} - {*SHARES, ""})]
    splits, ids = _renumbered(given, codes, names), table.text_digests("id")
    if previous:
        splits = np.where(splits == _UNSET, _earlier_splits(table, roles, ids, previous, names), splits)
    if count := int((splits == _UNSET).sum()):
        main = {*roles.image, *vocabulary.TEXT}
        families = find_families(table.text_digests("group"), cell_keys(table, roles), main, min(SHARES.values()))
        _join_families(splits, families)
        _deal(splits, families, factorize(table.column("label"))[1], _lots(ids))
        log.info("%s rows had no split, and were divided 70/15/15 by label, related rows together.", f"{count:,}")
    return table.replacing({"split": pa.array(names).take(splits)})


def sampled(table: Table, size: int, spared: int = 0) -> Table:
    """The first `spared` rows, and `size` of the others: each split and label in proportion, and none left empty."""
    strata = np.unique(digests.of_rows(*map(table.text_digests, ("split", "label")))[spared:], return_inverse=True)[1]
    lots, sizes = _lots(table.text_digests("id")[spared:]), np.bincount(strata)
    ranks = np.empty(len(strata))
    ranks[np.lexsort((lots, strata))] = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    turns = np.where(ranks == 0, 0, (ranks + 0.5) / sizes[strata])
    wanted = np.arange(len(table)) < spared
    wanted[spared + np.lexsort((strata, lots, turns))[:size]] = True
    return table.keeping(wanted)


def _lots(ids: np.ndarray) -> np.ndarray:
    """A number per row that looks random and never changes."""
    return np.ascontiguousarray(ids).view("<u8")[::2]


def _renumbered(values: Sequence[str], codes: np.ndarray, names: list[str]) -> np.ndarray:
    return np.array([names.index(value) if value else _UNSET for value in values])[codes]


def _earlier_splits(table: Table, roles: Roles, ids: np.ndarray, previous: Dataset, names: list[str]) -> np.ndarray:
    """The split that each row had: found by its content, as ids may have been renumbered, or else by its id."""
    old = previous.table
    twins = lookup(ids, old.text_digests("id"))
    if shared := [column for column in roles.content if column in previous.roles.content]:
        now, then = (digests.of_rows(*map(rows.digests, shared)) for rows in (table, old))
        by_content = lookup(now, then)
        blank = np.logical_and.reduce([table.digests(column) == b"" for column in shared])
        unchanged = (twins >= 0) & (then[twins] == now)
        twins = np.where(unchanged | blank | (by_content < 0), twins, by_content)
    return np.where(twins >= 0, _renumbered(*factorize(old.column("split")), names)[twins], _UNSET)


def _join_families(splits: np.ndarray, families: np.ndarray) -> None:
    """Put new rows where their relatives are; in the first of those splits, if there are several."""
    placed, none = splits != _UNSET, np.iinfo(splits.dtype).max
    first, last = np.full(families.max() + 1, none), np.full(families.max() + 1, _UNSET)
    np.minimum.at(first, families[placed], splits[placed])
    np.maximum.at(last, families[placed], splits[placed])
    joining = ~placed & (first[families] != none)
    splits[joining] = first[families[joining]]
    if torn := int((first < last)[families[joining]].sum()):
        log.warning(
            "%d new rows share content with old rows of several splits. `fstore audit` shows the overlap.", torn
        )


def _deal(splits: np.ndarray, families: np.ndarray, labels: np.ndarray, lots: np.ndarray) -> None:
    """Hand each unplaced family, the largest first, to the split that is furthest short of its labels."""
    rows, classes = np.flatnonzero(splits == _UNSET), labels.max() + 1
    held = [np.bincount(labels[splits == split], minlength=classes).tolist() for split in range(len(SHARES))]
    sizes, family_lots = np.bincount(families), np.zeros(families.max() + 1, np.uint64)
    np.maximum.at(family_lots, families, lots)
    rows = rows[np.lexsort((families[rows], family_lots[families[rows]], -sizes[families[rows]]))]
    starts = np.flatnonzero(np.diff(families[rows], prepend=_UNSET))
    ends, ordered, chosen = [*starts[1:].tolist(), len(rows)], labels[rows].tolist(), []
    shares = list(SHARES.values())
    for start, end in zip(starts.tolist(), ends, strict=False):
        members = ordered[start:end]
        fullness = [
            (sum(map(counts.__getitem__, members)) + len(members) ** 2 / 2) / share
            for counts, share in zip(held, shares, strict=True)
        ]
        chosen.append(fullness.index(min(fullness)))
        for label in members:
            held[chosen[-1]][label] += 1
    for empty in (split for split in (2, 1) if not any(held[split])):
        if chosen.count(0) > 1:  # with few families, train's smallest goes to test or val rather than none
            chosen[-1 - chosen[::-1].index(0)] = empty
    splits[rows] = np.repeat(np.array(chosen, int), sizes[families[rows[starts]]])
