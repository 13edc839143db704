"""Which task a column of labels poses."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from featurestore.datasets.labels import numbers, sets
from featurestore.datasets.labels.cells import is_missing
from featurestore.datasets.labels.numbers import Mark, Number
from featurestore.datasets.tasks import Task
from featurestore.errors import InputError

_SMALL = 20  # whole numbers up to it are classes, and so are as few values that recur
_RARE = 0.01  # of the rows: so few with several labels may be slips
_CLASS_NAME = re.compile(r"(.*[_.-])?(class|category|intent|topic|cluster|id|idx|code)")
_LABEL_NAME = re.compile(r"(.*[_.-])?(labels?|target|y)")
_JOINED_IDS = re.compile(r"\d+(\s*[|;,]\s*\d+)+")
_WITH_UNIT = re.compile(r"-?\d[\d.,]* ?(?P<unit>[^\d.,]{1,12})")
_LEADING_ZERO = re.compile(r"0\d")


class AmbiguousTask(InputError):
    """A column that could pose either of two tasks."""


def find_task(counts: Mapping[str, int], column: str, mark: Mark | None = None) -> Task:
    """The task of a column, from the rows of each distinct cell. It raises `AmbiguousTask` rather than guess."""
    filled = {cell: count for cell, count in counts.items() if cell and not is_missing(cell)}
    if not filled:
        return "classes"
    return _of_lists(filled, column) or _of_numbers(filled, column, mark) or _of_joined(filled, column)


def _of_lists(counts: Mapping[str, int], column: str) -> Task | None:
    lists = [cell for cell in counts if sets.is_list(cell)]
    # [0, 10] beside (10, 20] is a range.
    if not lists or any(cell[0] in "[(" and not sets.is_list(cell) and "," in cell for cell in counts):
        return None
    if _share(lists, counts) < _RARE:
        raise _ask(column, f"has a list in a few rows, such as {lists[0][:60]!r}", "multilabel", "classes")
    return "multilabel"


def _of_numbers(counts: Mapping[str, int], column: str, mark: Mark | None) -> Task | None:
    found = {cell: number for cell in counts if (number := numbers.parse(cell))}
    strays = [cell for cell in counts if cell not in found]
    if not found and _have_one_unit(strays):
        return "regression"  # reading them then fails, and names the cause
    if _share(list(found), counts) <= 0.5 or any(map(_JOINED_IDS.fullmatch, strays)):
        return None
    marks = [mark] if mark else numbers.possible_marks(found.values()) or list(numbers.MARKS)
    decimals = [cell for cell, number in found.items() if _has_fraction(number, marks)]
    if len(decimals) <= len(strays):
        _check_are_classes(found, counts, column, marks[0])
        return None if strays else "classes"
    if not mark and _could_be_pairs(found):
        problem = f"has cells such as {decimals[0]!r}, which could be one number or two labels"
        raise _ask(column, problem, "regression", "multilabel")
    if code := next((cell for cell in decimals if _LEADING_ZERO.match(cell)), None):
        raise _ask(column, f"has cells such as {code!r}, which could be numbers or codes", "regression", "classes")
    return "regression"


def _have_one_unit(cells: list[str]) -> bool:
    """Whether many cells are each a number and then the same word, as 3.5 kg is."""
    units = {parts and parts["unit"] for parts in map(_WITH_UNIT.fullmatch, cells)}
    return len(cells) > _SMALL and len(units) == 1 and None not in units


def _has_fraction(number: Number, marks: list[Mark]) -> bool:
    return any(number.magnitude(mark) % 1 > 0 for mark in marks if mark in number.marks)


def _could_be_pairs(cells: Iterable[str]) -> bool:
    """Whether cells such as 0,27 could be two labels' ids, as they can't if 3,3 or 3,05 or -3,5 is among them."""
    rows = [cell.split(",") for cell in cells]
    parts = [part for row in rows for part in row]
    if not all(part.isdigit() and not _LEADING_ZERO.match(part) for part in parts):
        return False
    pairs = [row for row in rows if len(row) > 1]
    firsts = {row[0] for row in rows}
    return all(row[0] != row[1] for row in pairs) and 2 * sum(row[1] in firsts for row in pairs) >= len(pairs)


def _check_are_classes(found: Mapping[str, Number], counts: Mapping[str, int], column: str, mark: Mark) -> None:
    """Ask, unless whole numbers are small or few, count from 0 or 1 under a label's name, or are named as codes."""
    values = {number.magnitude(mark) for number in found.values() if mark in number.marks}
    largest = max(values, default=0)
    few = len(values) <= min(_SMALL, max(5, sum(counts.values()) / 2))
    numbered = len(values) >= largest / 2 and min(values, default=0) <= 1 and _LABEL_NAME.fullmatch(column)
    codes = _CLASS_NAME.fullmatch(column) or any(map(_LEADING_ZERO.match, found))
    if not (largest <= _SMALL or few or numbered or codes):
        problem = f"has {len(values):,} different whole numbers, up to {largest:,.0f}"
        raise _ask(column, problem, "regression", "classes")


def _of_joined(counts: Mapping[str, int], column: str) -> Task:
    """Multi-label if names recur in other company and in other places, as those in "Paris, France" don't."""
    separator = next((each for each in sets.SEPARATORS if any(each in cell for cell in counts)), None)
    if not separator:
        if rare := sets.rare_separator(counts):
            example = next(cell for cell in counts if rare in cell)
            raise _ask_if_joined(column, example)
        return "classes"
    names = {cell: sets.split_by(separator, cell.casefold()) for cell in counts}
    joined = [cell for cell in counts if len(names[cell]) > 1]
    rows = {tuple(row) for row in names.values() if row}
    uses = Counter(name for row in rows for name in set(row))
    later = [name for row in rows for name in row[1:]]
    recurring = sum(uses[name] > 1 for name in later) / max(1, len(later))
    if not joined or (separator in ",\n" and recurring < 0.25):
        return "classes"
    if recurring >= 0.5 and {row[0] for row in rows} & set(later) and _share(joined, counts) >= _RARE:
        return "multilabel"
    raise _ask_if_joined(column, joined[0])


def _ask_if_joined(column: str, cell: str) -> AmbiguousTask:
    problem = f"has cells such as {cell[:60]!r}, which could be several labels or one"
    return _ask(column, problem, "multilabel", "classes")


def _share(cells: list[str], counts: Mapping[str, int]) -> float:
    return sum(counts[cell] for cell in cells) / sum(counts.values())


def _ask(column: str, problem: str, first: Task, second: Task) -> AmbiguousTask:
    return AmbiguousTask(f"The column {column!r} {problem}.\nGive --task {first!r} or --task {second!r}.")
