"""The automatic split, and samples. Both are seeded by the rows' ids, so the order of the rows doesn't matter."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from featurestore.errors import DamagedError

from . import digests, vocabulary
from .families import find_families
from .placements import Placements
from .roles import Roles
from .table import Table, factorize

log = logging.getLogger(__name__)

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
_UNSET = -1


def with_splits(table: Table, roles: Roles, earlier: Placements | None, lost: str | None = None) -> Table:
    """Give each row that has no split one: stratified, with related rows together and old rows where they were.

    `lost` names a damaged version that may have placed rows which `earlier` doesn't know.
    """
    given, codes = factorize(table.column("split"))
    if "" not in given:
        return table
    names = [*SHARES, *sorted({*given, *(factorize(earlier.splits)[0] if earlier else ())} - {*SHARES, ""})]
    splits, rows = _renumbered(given, codes, names), Placements.of(table, roles)
    if earlier:
        twins = rows.twins_in(earlier)
        old = _renumbered(*factorize(earlier.splits), names)[twins]
        splits = np.where((splits == _UNSET) & (twins >= 0), old, splits)
    if count := int((splits == _UNSET).sum()):
        if lost:
            raise DamagedError(
                f"{lost} is damaged, so the split that {count:,} rows may have had is lost.\nRestore it from a copy, "
                "give the rows a split column, or add the table under a new name to divide it anew."
            )
        splits, families = _with_relatives(splits, rows.before(earlier), roles, names)
        _deal(splits, families, factorize(table.column("label"))[1], _lots(rows.ids))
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


def _with_relatives(
    splits: np.ndarray, ever: Placements, roles: Roles, names: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The table's splits and families. Rows that have left it count as relatives too, since they may come back."""
    families = find_families(ever.groups, ever.cells, {*roles.image, *vocabulary.TEXT}, min(SHARES.values()))
    _join_families(splits, families[: len(splits)])  # those in the table come first
    joined = np.concatenate([splits, _renumbered(*factorize(ever.splits), names)[len(splits) :]])
    _join_families(joined, families)
    return joined[: len(splits)], families[: len(splits)]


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
