"""The three tasks, and how each writes a row's label as a string. In all of them, "" is an unlabelled row.

A class is its name. A number is `repr(float)`. A set is a JSON array of sorted names, with [] for none.
"""

import json
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Literal, get_args

import numpy as np

Task = Literal["classes", "multilabel", "regression"]
TASKS: tuple[Task, ...] = get_args(Task)
UNLABELLED = -1  # as a stratum

_MOST_BINS = 10
_BIN_ROWS = 20  # enough for train, val and test to get their shares of a bin


def as_numbers(labels: Iterable[str]) -> np.ndarray:
    """Regression labels as float64, with NaN for an unlabelled row."""
    return np.array([float(label) if label else np.nan for label in labels], np.float64)


def as_sets(labels: Iterable[str]) -> list[tuple[str, ...]]:
    """Multi-label labels as tuples of names. An unlabelled row gives (), as a row with no label that applies does."""
    parsed = cache(lambda label: tuple(json.loads(label or "[]")))
    return [parsed(label) for label in labels]


def join_set(labels: Iterable[str]) -> str:
    """Some names as one row's multi-label label."""
    return json.dumps(sorted(set(labels)), ensure_ascii=False, separators=(",", ":"))


def as_values(task: Task, labels: Iterable[str]) -> list[str | float | list[str] | None]:
    """Labels as plain Python and JSON values: a class's name, a float or a list. The last two have None for none."""
    given = list(labels)
    if task == "regression":
        return [float(label) if label else None for label in given]
    if task == "multilabel":
        return [list(names) if label else None for label, names in zip(given, as_sets(given), strict=True)]
    return list(given)


def strata(task: Task, labels: Iterable[str]) -> np.ndarray:
    """Each row's stratum, numbered from 0 with no gaps and whatever the rows' order, or -1 if it is unlabelled.

    A stratum is a class, one of up to ten quantile bins, or the rarest label of a set.
    """
    given = list(labels)
    labelled = np.array([bool(label) for label in given], bool)
    known = [label for label in given if label]
    result = np.full(len(given), UNLABELLED, np.int64)
    if not known:
        return result
    if task == "regression":
        result[labelled] = _quantile_bins(as_numbers(known))
    elif task == "multilabel":
        result[labelled] = _numbered(_rarest(as_sets(known)))
    else:
        result[labelled] = _numbered(known)
    return result


def _quantile_bins(numbers: np.ndarray) -> np.ndarray:
    """Bins of about equal size. Equal numbers share a bin, that of their middle rank."""
    bins = min(max(len(numbers) // _BIN_ROWS, 2), _MOST_BINS)
    _, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    middles = (np.cumsum(counts) - counts / 2) / len(numbers)
    return np.unique(np.floor(middles * bins), return_inverse=True)[1][codes]


def _rarest(sets: list[tuple[str, ...]]) -> list[str]:
    """Each set's rarest label, since common labels spread evenly by themselves. The empty set gives ""."""
    counts = Counter(name for names in sets for name in names)
    return [min(names, key=lambda name: (counts[name], name), default="") for names in sets]


def _numbered(names: list[str]) -> list[int]:
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return [numbers[name] for name in names]
