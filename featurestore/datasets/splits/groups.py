"""Which rows must stay in one split."""

from collections.abc import Collection, Sequence

import numpy as np

from featurestore.datasets import digests
from featurestore.errors import warn

_NO_CODE = -1
_SMALL_FAMILY = 10
_RARE_SHARE = 0.01
_SPLITS = 3


def find_groups(
    groups: np.ndarray, cells: dict[str, np.ndarray], main: Collection[str], smallest_share: float
) -> np.ndarray:
    """Number the sets of rows that are linked by a group, a text or a picture.

    A column of few values, such as a source, would chain the rows into a few huge sets. The common values of such
    columns stop linking, the least varied column first, and those of `main` columns only if no split is possible.
    Groups and equal rows always link.
    """
    filled = np.logical_or.reduce([keys != b"" for keys in cells.values()])
    always = [_codes(groups), _codes(np.where(filled, digests.of_rows(*cells.values()), b""))]
    # One numbering for all columns, so that a picture links rows whichever column it stands in.
    columns = dict(zip(cells, _codes(np.concatenate(list(cells.values()))).reshape(len(cells), -1), strict=True))
    small = max(np.bincount(_components(always)).max(), _SMALL_FAMILY, smallest_share * len(groups))

    def linked_by(links: dict[str, np.ndarray]) -> np.ndarray:
        return _components([*always, np.stack(list(links.values()))] if links else always)

    linking = dict(columns)
    while True:
        families = linked_by(linking)
        sizes = np.bincount(families)
        possible = len(sizes) >= _SPLITS and sizes.max() <= (1 - smallest_share) * len(families)
        loose = [name for name in linking if not possible or (name not in main and _largest(linking[name]) > small)]
        if sizes.max() <= small or not loose:
            break
        del linking[max(loose, key=lambda name: _largest(linking[name]))]

    # One placeholder, such as "[deleted]", must not free the column's other repeats.
    for name in [name for name in columns if name not in linking]:
        for most in (max(_RARE_SHARE * len(groups), _SMALL_FAMILY), _SMALL_FAMILY):
            rare = {name: _rare(columns[name], most)}
            joined = linked_by(linking | rare)
            if np.bincount(joined).max() <= max(small, sizes.max()):
                linking |= rare
                families = joined
                break
        values = (
            f"a common value of {name!r} (in over {int(most):,} rows)" if name in linking else f"a value of {name!r}"
        )
        warn(f"Rows that share {values} may be in different splits: they are too many for one. --group overrides that.")
    return families


def linked(*keys: np.ndarray) -> np.ndarray:
    """Number the sets of rows that are linked by equal keys in any of the arrays. A blank digest links nothing."""
    return _components(
        [_codes(each) if each.dtype == "S16" else np.unique(each, return_inverse=True)[1] for each in keys]
    )


def _codes(keys: np.ndarray) -> np.ndarray:
    return np.where(keys == b"", _NO_CODE, np.unique(keys, return_inverse=True)[1]).astype(np.int32)


def _largest(codes: np.ndarray) -> int:
    """How many rows share the commonest value."""
    return int(np.bincount(codes[codes != _NO_CODE]).max(initial=0))


def _rare(codes: np.ndarray, most: float) -> np.ndarray:
    """The codes without those that more than `most` rows share."""
    shifted = codes - _NO_CODE
    return np.where(np.bincount(shifted)[shifted] > most, _NO_CODE, codes)


def _components(links: Sequence[np.ndarray]) -> np.ndarray:
    """Connect each row to one row that has the same code. A 2-D array holds several codes per row."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, edges = links[0].shape[-1], []
    for codes in links:
        filled = codes != _NO_CODE
        rows = np.nonzero(filled)[-1].astype(np.int32)
        holder = np.zeros(codes.max() + 1, np.int32)
        holder[codes[filled]] = rows
        edges.append(np.stack([rows, holder[codes[filled]]]))
    pairs = np.hstack(edges)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return connected_components(graph, directed=False)[1]
