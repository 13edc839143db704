"""Numbers as people and spreadsheets write them: 3.5, 3,5, 1,234.5, 1.234,5, 35%, $3.50 and (3.5)."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from featurestore.datasets.labels.cells import BadLabel, is_missing, listed
from featurestore.errors import InputError, warn

Mark = Literal["point", "comma"]
MARKS: dict[Mark, str] = {"point": ".", "comma": ","}

_PARTS = re.compile(
    r"(?P<before>[-+($€£¥ ]{0,4})(?P<digits>[0-9.,][0-9.,' ]{0,60}?)"
    r"(?:e(?P<exponent>[-+]?[0-9]{1,4}))?(?P<after>[-)%$€£¥ ]{0,4})"
)
_DIGITS = {
    "point": re.compile(r"(?=.*\d)(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?"),
    "comma": re.compile(r"(?=.*\d)(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?"),
}
_PLAIN = re.compile(r"(-?)([0-9]{1,20}\.(?:[0-9]{1,2}|[0-9]{4,40}))")  # most cells; it can be read in one way only
_SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
_NO_GROUPING = str.maketrans("", "", ".,' ")
_LOOKALIKES = str.maketrans("\u2212\u2013\u2019", "--'")


class Number(NamedTuple):
    """A number's parts as they were typed. `marks` are the decimal marks with which its digits make sense."""

    sign: int
    digits: str
    exponent: int
    unit: str
    marks: tuple[Mark, ...]

    def magnitude(self, mark: Mark, shift: int = 0) -> float:
        """Its size, with the decimal mark moved by `shift` places."""
        whole, _, fraction = self.digits.partition(MARKS[mark])
        return float(f"0{whole.translate(_NO_GROUPING)}.{fraction}e{self.exponent + shift}")

    def value(self, mark: Mark) -> float:
        return self.sign * self.magnitude(mark, -2 if self.unit == "%" else 0) + 0.0  # the sum makes -0.0 into 0.0


def parse(cell: str) -> Number | None:
    """The number in a cell, if it holds one."""
    if usual := _PLAIN.fullmatch(cell):
        return Number(_SIGNS[usual[1]], usual[2], 0, "", ("point",))
    plain = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES)
    if not (parts := _PARTS.fullmatch(plain.lower())):
        return None
    around = (parts["before"] + parts["after"]).replace(" ", "")
    signs = "".join(letter for letter in around if letter in "+-()")
    unit = "".join(letter for letter in around if letter not in signs)
    marks = tuple(mark for mark in MARKS if _DIGITS[mark].fullmatch(parts["digits"]))
    if not marks or signs not in _SIGNS or len(unit) > 1:
        return None
    return Number(_SIGNS[signs], parts["digits"], int(parts["exponent"] or 0), unit, marks)


def possible_marks(numbers: Collection[Number]) -> list[Mark]:
    """The decimal marks that a column may use: one, unless they give different values or none fits every cell."""
    marks = [mark for mark in MARKS if all(mark in number.marks for number in numbers)]
    if len(marks) < 2 or any("," in number.digits for number in numbers):
        return marks
    # Every point has three digits after it. Beside 950, 1.234 may be 1234; beside 950.000, it is not.
    pointed = ["." in number.digits for number in numbers]
    bare = any(number.digits.isdigit() and len(number.digits) > 1 for number in numbers)
    return marks if any(pointed) and bare else ["point"]


def number_labels(cells: Iterable[str], column: str, mark: Mark | None) -> dict[str, str]:
    """The regression label of each distinct cell."""
    labels = {"": ""}
    numbers = {}
    for cell in filter(None, cells):
        if is_missing(cell):
            labels[cell] = ""
        elif number := parse(cell):
            numbers[cell] = number
        else:
            raise BadLabel(cell, "is no number. Repair or clear it, or give --task 'classes'")
    if missing := [repr(cell) for cell in labels if cell]:
        warn(f"Rows with {listed(missing)} in {column!r} have no number, so they are unlabelled.")
    _check_one_unit(numbers)
    mark = mark or _find_mark(numbers, column)
    for cell, number in numbers.items():
        if mark not in number.marks:
            raise BadLabel(cell, f"is no number with a decimal {mark}. Repair it, or give another --decimal")
        if not math.isfinite(value := number.value(mark)):
            raise BadLabel(cell, "is too large a number. Repair or clear it")
        labels[cell] = repr(value)
    return labels


def _check_one_unit(numbers: dict[str, Number]) -> None:
    """Refuse $5 beside €5, and 45% beside 45, which may be 45% as well."""
    examples = {number.unit: cell for cell, number in numbers.items() if number.digits.strip("0.,")}
    if "%" not in examples:
        examples.pop("", None)
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise BadLabel(second, f"has another unit than {first!r}. Write all in one unit")


def _find_mark(numbers: dict[str, Number], column: str) -> Mark:
    marks = possible_marks(numbers.values())
    if len(marks) == 1:
        return marks[0]
    if marks:
        cell, number = next(item for item in numbers.items() if {".", ","} & set(item[1].digits))
        raise InputError(
            f"{cell!r} in {column!r} could be {number.value('point'):.15g} or {number.value('comma'):.15g}.\n"
            "Say which mark starts the decimals: --decimal 'point' or --decimal 'comma'."
        )
    only = {mark: [cell for cell, number in numbers.items() if number.marks == (mark,)] for mark in MARKS}
    rare, usual = sorted(MARKS, key=lambda mark: len(only[mark]))
    raise BadLabel(only[rare][0], f"has a decimal {rare}, and {only[usual][0]!r} a {usual}. Write all in one way")
