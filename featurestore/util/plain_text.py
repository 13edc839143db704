"""Keeping users' text plain text, in a spreadsheet and on a terminal."""

import re
from typing import Any

# A signed number stays that number, and a sign alone stays text.
_NO_FORMULA = re.compile(r"[+-]((\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?)?", re.ASCII)


def never_a_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would compute."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NO_FORMULA.fullmatch(cell):
        return f"'{cell}"
    return cell


def printable(cell: object) -> str:
    """One line of text that can't steer a terminal. Zero-width joiners stay, since Persian and emoji need them."""
    text = "" if cell is None else str(cell)
    return "".join(letter if letter.isprintable() or letter in "\u200c\u200d" else " " for letter in text)
