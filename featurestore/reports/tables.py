"""Tables of text, which every format but CSV shows alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from featurestore.evaluation.runs.run import Run
from featurestore.util.plain_text import printable

SETTING_LETTERS = 80
_WORDS = {
    *("setup", "classifier", "precision", "settings", "run", "table", "feature", "recipe", "versions", "read by"),
    *("label", "true label", "taken for", "slice", "id", "split", "suggested"),
}

Row = dict[str, str]


class Mark(NamedTuple):
    """A value to plot, maybe with its interval."""

    value: float
    interval: Sequence[float] | None = None


@dataclass(frozen=True)
class Table:
    """A table of text, with a dictionary for each row."""

    title: str
    caption: str
    rows: list[Row]
    marks: Sequence[Mark | None] = ()  # one for each row, which the page plots beside it
    marked: str = ""  # what they show

    @property
    def headers(self) -> list[str]:
        """The first row's, without those of empty columns."""
        return [header for header in self.rows[0] if any(row.get(header) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        headers = self.headers
        return [[row.get(header, "") for header in headers] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [header not in _WORDS for header in self.headers]


def method(run: Run, shots: bool = True) -> str:
    """A run's classifier, with whatever else tells it from other runs of its setup."""
    words = [run.classifier]
    if shots and run.shots:
        words.append(f"{run.shots:,}-shot")
    if folds := run.options.get("cv"):
        words.append(f"{folds} folds")
    words += [f"where {condition}" for condition in run.options.get("where") or ()]
    return ", ".join(words)


def naming(place: int, run: Run) -> Row:
    """The cells that name a run, whose place is counted from 1."""
    return {"#": str(place), "setup": run.setup, "classifier": method(run)}


def clipped(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def setting(value: object) -> str:
    return clipped(f"{value:g}" if isinstance(value, float) else str(value), SETTING_LETTERS)
