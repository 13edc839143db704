"""Keeping users' text from being computed when a spreadsheet opens a CSV file."""

import re
from typing import Any

# A signed number stays that number, and a sign alone stays text.
_NO_FORMULA = re.compile(r"[+-]((\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?)?", re.ASCII)


def never_a_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would compute."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NO_FORMULA.fullmatch(cell):
        return f"'{cell}"
    return cell
