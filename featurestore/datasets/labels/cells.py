"""What the readers of numbers, sets and classes share."""

from collections.abc import Sequence

_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "\u2013", "\u2014", "?", "."}


class BadLabel(ValueError):
    """A cell that is no label of its task. The caller, who knows the row, makes the message."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(cell, problem)
        self.cell = cell
        self.problem = problem


def is_missing(cell: str) -> bool:
    """Whether a cell is a usual way to write that there is no number."""
    return cell.lower() in _MISSING


def listed(items: Sequence[str]) -> str:
    """A few items, for a message."""
    shown = ", ".join(items[:5])
    return f"{shown}, and more" if len(items) > 5 else shown
