"""A run's answers for some rows, as a result, as JSON and as a CSV file. It imports only NumPy."""

import csv
import io
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from featurestore.datasets.tasks import Task, join_set
from featurestore.errors import warn
from featurestore.scores.targets import TARGETS, Outputs
from featurestore.util.arrays.frames import data_frame
from featurestore.util.arrays.strings import for_caller
from featurestore.util.plain_text import never_a_formula

if TYPE_CHECKING:
    import pandas as pd

NAMED_ROWS = 10
NO_ANSWER = {"classes": "", "multilabel": None, "regression": math.nan}


@dataclass(frozen=True, eq=False)
class Predicted:
    """An answer for each row, in table order.

    Attributes:
        ids: The rows' ids.
        predicted: Each row's label, list of labels, or number. A row that got none has `""`, None or NaN.
        classes: The labels that the run knows. Regression has none.
        probabilities: A column for each of `classes`, if the run gives any. A row with no answer has NaNs.
        skipped: Why each row without an answer has none, by id.
        task: "classes", "multilabel" or "regression".
        first_cells: What the first rows show, by column, for a person to read.
        partial: What each row lacked that an `auto` run answered from its other cells, by id.
    """

    ids: np.ndarray
    predicted: np.ndarray
    classes: list[str]
    probabilities: np.ndarray | None
    skipped: dict[str, str] = field(default_factory=dict)
    task: Task = "classes"
    first_cells: list[dict[str, str | None]] = field(default_factory=list, repr=False)
    partial: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_outputs(
        cls,
        ids: np.ndarray,
        outputs: Outputs,
        task: Task,
        answered: np.ndarray | slice = slice(None),
        skipped: Mapping[str, str] | None = None,
        partial: Mapping[str, str] | None = None,
    ) -> "Predicted":
        """The result of a classifier's outputs, which are those of the rows at the positions `answered`."""
        labels = np.full(len(ids), "", object)
        labels[answered] = outputs.predicted
        probabilities = None
        if outputs.probabilities is not None:
            probabilities = np.full((len(ids), len(outputs.classes)), np.nan)
            probabilities[answered] = outputs.probabilities
        predicted = TARGETS[task].values(labels)
        classes = list(outputs.classes)
        reasons = dict(skipped or {})
        return cls(for_caller(ids), predicted, classes, probabilities, reasons, task, partial=dict(partial or {}))

    def __len__(self) -> int:
        return len(self.ids)

    def without(self, reasons: Mapping[str, str]) -> "Predicted":
        """The same with no answer for some ids."""
        dropped = np.array([name in reasons for name in self.ids.tolist()], bool)
        predicted = self.predicted.copy()
        predicted[dropped] = NO_ANSWER[self.task]
        probabilities = None if self.probabilities is None else np.where(dropped[:, None], np.nan, self.probabilities)
        skipped = {**self.skipped, **reasons}
        partial = {name: reason for name, reason in self.partial.items() if name not in reasons}
        return replace(self, predicted=predicted, probabilities=probabilities, skipped=skipped, partial=partial)

    def warn_of_gaps(self) -> None:
        """Name the first rows that got no answer, or got one without some cell, and say why."""
        if self.partial:
            count = f"{len(self.partial):,} of {len(self):,}"
            warn(f"{count} rows lack some feature, and are labelled from the others:\n{_listed(self.partial)}")
        if self.skipped:
            warn(f"No label for {len(self.skipped):,} of {len(self):,} rows:\n{_listed(self.skipped)}")

    @property
    def columns(self) -> list[str]:
        """The header of `rows` and of the CSV file."""
        return ["id", "predicted", *(f"p_{label}" for label in self.classes if self.probabilities is not None)]

    def rows(self) -> Iterator[list[Any]]:
        """The cells under `columns`, with None for what is unknown."""
        shares = np.empty((len(self), 0)) if self.probabilities is None else self.probabilities
        for name, answer, row in zip(self.ids.tolist(), self.predicted.tolist(), shares, strict=True):
            yield [name, *map(_known, [answer, *row.tolist()])]

    def to_json(self) -> dict[str, Any]:
        """The document that `fstore predict --json` prints."""
        rows = [dict(zip(self.columns, row, strict=True)) for row in self.rows()]
        gaps = {"skipped": self.skipped, "partial": self.partial}
        return {"task": self.task, "classes": self.classes, "rows": rows, **gaps}

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame with the columns of the CSV file."""
        predicted = [label or None for label in self.predicted.tolist()] if self.task == "classes" else self.predicted
        shares = [] if self.probabilities is None else list(self.probabilities.T)
        return data_frame(dict(zip(self.columns, [self.ids, predicted, *shares], strict=True)))

    def write(self, out: str | os.PathLike[str]) -> None:
        """Write the rows as a CSV file, in which no cell is a spreadsheet's formula. A list is a JSON array."""
        from featurestore.util.files import output_file

        with output_file(Path(out)) as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            writer = csv.writer(text)
            writer.writerow(self.columns)
            writer.writerows(map(_csv_cell, row) for row in self.rows())


def _listed(reasons: Mapping[str, str]) -> str:
    lines = [f"  {name!r}: {reason}" for name, reason in list(reasons.items())[:NAMED_ROWS]]
    if len(reasons) > NAMED_ROWS:
        lines.append("  The result's JSON names the others.")
    return "\n".join(lines)


def _known(cell: Any) -> Any:
    return None if cell == "" or (isinstance(cell, float) and math.isnan(cell)) else cell


def _csv_cell(cell: Any) -> Any:
    return join_set(cell) if isinstance(cell, list) else never_a_formula(cell)
