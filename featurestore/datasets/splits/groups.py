"""Which rows must stay in one split."""

from collections.abc import Collection

import numpy as np

from featurestore.datasets import digests
from featurestore.errors import warn
from featurestore.util.arrays.joins import NO_CODE, connected_components, key_codes

_SMALL_GROUP = 10
_RARE_SHARE = 0.01
_SPLITS = 3


def find_groups(
    named: np.ndarray, cells: dict[str, np.ndarray], main: Collection[str], smallest_share: float
) -> np.ndarray:
    """Number the groups of rows that are linked by a text, a picture or `named`, the digests of the group column.

    A column of few values, such as a source, would chain the rows into a few huge groups. The common values of such
    columns stop linking, the least varied column first, and those of `main` columns only if no split is possible.
    Named groups and equal rows always link.
    """
    filled = np.logical_or.reduce([keys != b"" for keys in cells.values()])
    always = [key_codes(named), key_codes(np.where(filled, digests.of_rows(*cells.values()), b""))]
    # One numbering for all columns, so that a picture links rows whichever column it stands in.
    columns = dict(zip(cells, key_codes(np.concatenate(list(cells.values()))).reshape(len(cells), -1), strict=True))
    small = max(np.bincount(connected_components(always)).max(), _SMALL_GROUP, smallest_share * len(named))

    def linked_by(links: dict[str, np.ndarray]) -> np.ndarray:
        return connected_components([*always, np.stack(list(links.values()))] if links else always)

    linking = dict(columns)
    while True:
        groups = linked_by(linking)
        sizes = np.bincount(groups)
        possible = len(sizes) >= _SPLITS and sizes.max() <= (1 - smallest_share) * len(groups)
        loose = [name for name in linking if not possible or (name not in main and _largest(linking[name]) > small)]
        if sizes.max() <= small or not loose:
            break
        del linking[max(loose, key=lambda name: _largest(linking[name]))]

    # One placeholder, such as "[deleted]", must not free the column's other repeats.
    for name in [name for name in columns if name not in linking]:
        for most in (max(_RARE_SHARE * len(named), _SMALL_GROUP), _SMALL_GROUP):
            rare = {name: _rare(columns[name], most)}
            joined = linked_by(linking | rare)
            if np.bincount(joined).max() <= max(small, sizes.max()):
                linking |= rare
                groups = joined
                break
        values = (
            f"a common value of {name!r} (in over {int(most):,} rows)" if name in linking else f"a value of {name!r}"
        )
        warn(f"Rows that share {values} may be in different splits: they are too many for one. --group overrides that.")
    return groups


def _largest(codes: np.ndarray) -> int:
    """How many rows share the commonest value."""
    return int(np.bincount(codes[codes != NO_CODE]).max(initial=0))


def _rare(codes: np.ndarray, most: float) -> np.ndarray:
    """The codes without those that more than `most` rows share."""
    shifted = codes - NO_CODE
    return np.where(np.bincount(shifted)[shifted] > most, NO_CODE, codes)
