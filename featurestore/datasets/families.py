"""Which rows must stay in one split."""

import logging
from collections.abc import Collection, Sequence

import numpy as np

from . import digests

log = logging.getLogger(__name__)

_NO_CODE = -1
_SMALL_FAMILY = 10
_SPLITS = 3


def find_families(
    groups: np.ndarray, cells: dict[str, np.ndarray], main: Collection[str], smallest_share: float
) -> np.ndarray:
    """Number the sets of rows that are linked by a group, a text or a picture.

    A column of few values, such as a source, would chain the rows into a few huge sets. Such columns stop linking,
    the least varied first, and `main` columns only if no split is possible. Groups and equal rows always link.
    """
    filled = np.logical_or.reduce([keys != b"" for keys in cells.values()])
    always = [_codes(groups), _codes(np.where(filled, digests.of_rows(*cells.values()), b""))]
    # One numbering for all columns, so that a picture links rows whichever column it stands in.
    linking = dict(zip(cells, _codes(np.concatenate(list(cells.values()))).reshape(len(cells), -1), strict=True))
    unavoidable = max(np.bincount(_components(always)).max(), _SMALL_FAMILY)
    while True:
        families = _components([*always, np.stack(list(linking.values()))] if linking else always)
        sizes = np.bincount(families)
        small = max(unavoidable, smallest_share * len(families))
        if sizes.max() <= small:
            return families
        possible = len(sizes) >= _SPLITS and sizes.max() <= (1 - smallest_share) * len(families)
        loose = [name for name in linking if not possible or (name not in main and _largest(linking[name]) > small)]
        if not loose:
            return families
        column = max(loose, key=lambda name: _largest(linking[name]))
        del linking[column]
        log.warning("Rows that share a value of %r are too many to keep in one split; --group would do so.", column)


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
