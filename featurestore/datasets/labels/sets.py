"""Several labels in a row: a list, names joined by a separator, or a 0/1 column for each."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from featurestore.datasets.labels import numbers
from featurestore.datasets.labels.cells import BadLabel, is_missing
from featurestore.datasets.table import Table, factorize
from featurestore.datasets.tasks import join_set
from featurestore.errors import InputError, warn

SEPARATORS = "|;\n,"  # where a column has several, the first joins the names
_RARE_SEPARATORS = "/+& "  # more often part of a name
_FEWEST_JOINED = 5  # distinct cells that show one of those to be a separator
_BLANK = -1
_UNKNOWN = -2
_TRUTHS = {"false": 0, "true": 1}
_OTHER_FLAGS = {"no": 0, "n": 0, "yes": 1, "y": 1, "x": 1, "": _BLANK, "-1": _UNKNOWN}
# As JSON, Python, NumPy or a person writes one. "[deleted]" is no list.
_LIST = re.compile(r"""\[\s*([\d\s.]*|["'\[{].*|[^\[\],]*,[^\[\]]*)\]|\(["'].*\)|\{(?!.*["']:)["'].*\}""", re.DOTALL)
_WHOLE = re.compile(r"\A(-?\d+)\.0*\Z")
_FRACTION = re.compile(r"-?\d*\.\d+(e-?\d+)?")


def is_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def as_flag(cell: str) -> int | None:
    """0 or 1, if the cell is that number or false or true."""
    if number := numbers.parse(cell):
        value = number.value(number.marks[0])
        return int(value) if value in (0, 1) else None
    return _TRUTHS.get(cell.lower())


def holds_flags(cells: Sequence[str]) -> bool:
    """Whether a column is of 0 and 1. It may have a few stray words, but no other number."""
    filled = [cell for cell in cells if not is_missing(cell)]
    strays = [cell for cell in filled if as_flag(cell) is None]
    return 4 * len(strays) < len(filled) and not any(numbers.parse(cell) and cell != "-1" for cell in strays)


def split_by(separator: str, cell: str) -> list[str]:
    return [name for part in cell.split(separator) if (name := part.strip())]


def rare_separator(cells: Collection[str]) -> str | None:
    """A slash, plus, ampersand or space, if many cells have it between names that are whole cells too."""
    for separator in _RARE_SEPARATORS:
        joined = [names for cell in cells if len(names := split_by(separator, cell)) > 1]
        whole = sum(name in cells for names in joined for name in names)
        if len(joined) >= _FEWEST_JOINED and whole >= 0.75 * sum(map(len, joined)):
            return separator
    return None


def names_of(cells: Iterable[str], known: Collection[str] = ()) -> dict[str, list[str]]:
    """The names in each distinct, filled cell. A `known` name is never split."""
    filled = list(filter(None, cells))
    lists = _as_positions({cell: _items(cell) for cell in filled if is_list(cell)})
    joined = {cell: [cell] for cell in filled if cell not in lists}
    whole = {*known, *(name for names in lists.values() for name in names)}
    is_first = True
    is_usual = lists or any(separator in cell for cell in joined for separator in SEPARATORS)
    for separator in SEPARATORS if is_usual else rare_separator(joined) or "":
        names = {name for each in joined.values() for name in each}
        parts = {name: split_by(separator, name) for name in names - whole if separator in name}
        if not is_first:
            # Beside "a|b", "a, b" is two names and "Arts, Culture" is one.
            parts = {name: pieces for name, pieces in parts.items() if set(pieces) <= names | whole}
        joined = {cell: [part for name in each for part in parts.get(name, [name])] for cell, each in joined.items()}
        is_first = is_first and not parts
    return lists | joined


def _items(cell: str) -> list[str]:
    inner = cell[1:-1].strip()
    if inner.startswith(("[", "{")):
        raise BadLabel(cell, "is a list of lists or objects. Write a list of names, or name another column")
    items = _quoted_items(cell) if inner.startswith(("'", '"')) else _bare_items(cell, inner)
    return [name for item in items if (name := item.strip())]


def _bare_items(cell: str, inner: str) -> list[str]:
    items = [_WHOLE.sub(r"\1", item.strip()) for item in inner.split("," if "," in inner else None)]
    if any(map(_FRACTION.fullmatch, items)):
        raise BadLabel(cell, "holds several numbers, and a regression has one. Give each a column of its own")
    return items


def _quoted_items(cell: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        return [str(item) for item in json.loads(cell) if item is not None]
    # Not `ast`, which would join the names in NumPy's ['a' 'b'].
    reader = shlex.shlex(cell[1:-1], posix=True)
    reader.whitespace += ","
    reader.whitespace_split = True
    reader.commenters = ""
    try:
        return list(reader)
    except ValueError as error:
        raise BadLabel(cell, "is a list with an open quote. Repair it") from error


def _as_positions(lists: dict[str, list[str]]) -> dict[str, list[str]]:
    """Lists of one length such as [0, 1, 0, 1], as the positions of their ones. Other lists stay as they are."""
    if len({len(items) for items in lists.values()}) != 1:
        return lists
    flags = [[as_flag(item) for item in items] for items in lists.values()]
    if any(None in row or len(row) < 2 for row in flags):
        return lists
    return {cell: [str(at) for at, flag in enumerate(row) if flag] for cell, row in zip(lists, flags, strict=True)}


def indicated(table: Table, names: Mapping[str, str]) -> tuple[list[str], bool]:
    """Each row's set, from a 0/1 column for each name; and whether every labelled row has exactly one."""
    flags = np.stack([_flags(table, column) for column in names], axis=1)
    if not (flags == 0).any() and (flags == 1).any():
        flags[flags == _BLANK] = 0  # a sheet in which people tick what applies
    complete = (flags >= 0).all(axis=1)
    if partial := int(((flags >= 0).any(axis=1) & ~complete).sum()):
        warn(f"{partial:,} rows have a value in only some of the label columns, so they are unlabelled.")
    patterns, codes = np.unique(flags, axis=0, return_inverse=True)
    every = np.array(list(names.values()), object)
    sets = np.array([join_set(every[row == 1]) if (row >= 0).all() else "" for row in patterns], object)
    return sets[codes.ravel()].tolist(), bool((flags[complete].sum(axis=1) == 1).all())


def _flags(table: Table, column: str) -> np.ndarray:
    cells, codes = factorize(table.column(f"column:{column}"))
    flags = []
    for cell in cells:
        flag = as_flag(cell)
        if flag is None and cell.lower() not in _OTHER_FLAGS and not is_missing(cell):
            raise InputError(
                f"Several label columns must each hold 0 or 1, and {column!r} holds {cell[:40]!r}.\n"
                "Repair that cell, or name one column with --label. The table keeps the others, for --target."
            )
        flags.append(_OTHER_FLAGS.get(cell.lower(), _UNKNOWN) if flag is None else flag)
    return np.array(flags, np.int8)[codes]
