"""Joining rows by id."""

import numpy as np


def positions_of(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each wanted id stands among distinct ids, or -1."""
    if np.array_equal(wanted, among):
        return np.arange(len(wanted))
    names, pool = wanted.tolist(), among.tolist()
    if len(names) < len(pool) // 2:  # the dictionary is the costly part, so it holds only what is wanted
        asked = set(names)
        index = {name: position for position, name in enumerate(pool) if name in asked}
    else:
        index = dict(zip(pool, range(len(pool)), strict=True))
    return np.fromiter((index.get(name, -1) for name in names), np.int64, len(names))


def examples(ids: np.ndarray) -> str:
    """A few ids, for a message."""
    return ", ".join(repr(name[:80]) for name in ids[:3].tolist()) + (f" and {len(ids) - 3:,} more" * (len(ids) > 3))
