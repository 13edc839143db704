"""Arrays of ids and labels. NumPy pads strings to the longest, so the store holds them as Python objects."""

from collections.abc import Iterable

import numpy as np

HARMLESS_WIDTH = 64  # characters
MOST_PADDING = 4  # the longest string over the mean, beyond that width


def as_objects(strings: Iterable[str]) -> np.ndarray:
    """An array of Python strings. An array that is one already is not copied."""
    return np.asarray(strings, object) if isinstance(strings, np.ndarray) else np.fromiter(strings, object)


def for_caller(strings: np.ndarray) -> np.ndarray:
    """A copy with NumPy's string dtype, which `np.save` stores without pickling, unless padding would bloat it."""
    cells = strings.tolist()
    longest = max(map(len, cells), default=0)
    if longest > HARMLESS_WIDTH and longest * len(cells) > MOST_PADDING * sum(map(len, cells)):
        return strings.astype(object)
    return strings.astype(f"U{max(1, longest)}")
