"""Joining rows by key, and linking rows that share one."""

from collections.abc import Sequence

import numpy as np

NO_CODE = -1


class KeyIndex:
    """Finds keys of a fixed-width dtype, such as digests or numbers, by binary search."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]

    def positions_of(self, wanted: np.ndarray) -> np.ndarray:
        """The first position of each wanted key, or -1."""
        if not len(self._sorted):
            return np.full(len(wanted), -1)
        nearest = np.searchsorted(self._sorted, wanted).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == wanted, self._order[nearest], -1)


def positions_of(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The position of each wanted key in `among`, or -1. Strings must be distinct; other keys give their first."""
    if among.dtype.kind not in "OUT" and wanted.dtype.kind not in "OUT":
        return KeyIndex(among).positions_of(wanted)
    if np.array_equal(wanted, among):
        return np.arange(len(wanted))
    names = wanted.tolist()
    known = among.tolist()
    if len(names) < len(known) // 2:  # the dictionary is the costly part, so it holds only what is wanted
        asked = set(names)
        index = {name: position for position, name in enumerate(known) if name in asked}
    else:
        index = dict(zip(known, range(len(known)), strict=True))
    return np.fromiter((index.get(name, -1) for name in names), np.int64, len(names))


def key_codes(keys: np.ndarray) -> np.ndarray:
    """Number the distinct keys, in the array's own shape. A blank digest gets `NO_CODE`."""
    codes = np.unique(keys, return_inverse=True)[1].reshape(keys.shape).astype(np.int32)
    if keys.dtype.kind == "S":
        codes[keys == b""] = NO_CODE
    return codes


def linked(*keys: np.ndarray) -> np.ndarray:
    """Number the groups of rows that are linked, directly or through others, by an equal key in any one of the arrays.

    An array has a key per row, or is of shape (columns, rows): then a key links whichever column it stands in.
    A blank digest links nothing.
    """
    return connected_components([key_codes(each) for each in keys])


def connected_components(links: Sequence[np.ndarray]) -> np.ndarray:
    """`linked`, for keys that `key_codes` has numbered already. Groups are in the order of their first rows."""
    from scipy.sparse import coo_array, csgraph

    count = links[0].shape[-1]
    edges = []
    for codes in links:
        # An edge from each row to one row with the same code is enough.
        filled = codes != NO_CODE
        rows = np.nonzero(filled)[-1].astype(np.int32)
        holder = np.zeros(codes.max(initial=0) + 1, np.int32)
        holder[codes[filled]] = rows
        edges.append(np.stack([rows, holder[codes[filled]]]))
    pairs = np.hstack(edges)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def examples(ids: np.ndarray) -> str:
    """A few ids, for a message."""
    shown = ", ".join(repr(name[:80]) for name in ids[:3].tolist())
    return f"{shown} and {len(ids) - 3:,} more" if len(ids) > 3 else shown
