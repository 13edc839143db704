"""Predicted labels, and their CSV file."""

import csv
import io
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.store.transfer.dumping import replacing
from featurestore.util.plain_text import never_a_formula


@dataclass(frozen=True, eq=False)
class Predicted:
    """A label for each row, in table order.

    Attributes:
        ids: The rows' ids.
        predicted: Their labels, with `""` for a row that got none.
        classes: The labels that the run knows.
        probabilities: A column for each of `classes`, if the run gives any. A row with no label has NaNs.
        skipped: Why each row without a label has none, by id.
    """

    ids: np.ndarray
    predicted: np.ndarray
    classes: list[str]
    probabilities: np.ndarray | None
    skipped: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def columns(self) -> list[str]:
        """The header of `rows` and of the CSV file."""
        return ["id", "predicted", *(f"p_{label}" for label in self.classes if self.probabilities is not None)]

    def rows(self) -> Iterator[list[Any]]:
        """The cells under `columns`, with None for what is unknown."""
        shares = np.empty((len(self), 0)) if self.probabilities is None else self.probabilities
        for name, label, row in zip(self.ids.tolist(), self.predicted.tolist(), shares, strict=True):
            yield [name, label or None, *(None if math.isnan(share) else share for share in row.tolist())]

    def to_json(self) -> dict[str, Any]:
        """The document that `fstore predict --json` prints."""
        rows = [dict(zip(self.columns, row, strict=True)) for row in self.rows()]
        return {"classes": self.classes, "rows": rows, "skipped": self.skipped}

    def write(self, out: str | os.PathLike[str]) -> None:
        """Write the rows as a CSV file, in which no cell is a spreadsheet's formula."""
        with replacing(Path(out)) as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            writer = csv.writer(text)
            writer.writerow(self.columns)
            writer.writerows(map(never_a_formula, row) for row in self.rows())
