"""`featurestore.ResidentModel`: what `load` returns, and what the server and `predict --text` ask."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featurestore.errors import InputError
from featurestore.evaluation.predicted import Predicted
from featurestore.scores.targets import Outputs
from featurestore.serving.rows import EmptyCellError, Kind, MissingColumnError, as_rows, named_cells, read_cell
from featurestore.util.host import usable_cores

Cells = dict[str, Any]  # one row's, by column, as `read_cell` gives them


@dataclass(frozen=True)
class Placement:
    """Where a model is loaded, and what may run there."""

    device: str | None = None
    trust_remote_code: bool = False
    threads: int | None = None  # that share one batch of a graph
    rows: int | None = None  # how many it will ever be asked about, if that is known

    @property
    def cores(self) -> int:
        """The threads that were asked for, here or as torch would be asked; else all that this process may use."""
        asked = os.environ.get("OMP_NUM_THREADS", "")
        return self.threads or (int(asked) if asked.isdecimal() else 0) or usable_cores()


class Outcomes(NamedTuple):
    """What became of some rows."""

    outputs: Outputs  # of those that were answered, in order
    skipped: dict[int, str]  # by place, why each other was not
    partial: dict[int, str]  # by place, what an answered row lacked


class ResidentModel(ABC):
    """A run that stays loaded with its encoders, as `load` returns it. Threads may share it, and it writes nothing.

    Attributes:
        name: The package's folder, or the run's id.
        version: The package's digest, or the run's id.
        run: The run's id.
        task: "classes", "multilabel" or "regression".
        classes: The labels that it knows. Regression has none.
        columns: What each column of a row holds: a "text", an "image", a "value" of the table, or the "vector" of
            an imported feature.
    """

    takes_blanks = False  # whether it has learnt to answer a row that lacks some of its texts and images

    def __init__(self, name: str, version: str, facts: Mapping[str, Any], columns: Mapping[str, Kind]) -> None:
        self.name = name
        self.version = version
        self.run: str = facts["id"]
        self.id_column: str | None = facts.get("id_column")  # of the table that a package's run learnt from
        self.task = facts["task"]
        self.classes: list[str] = list(facts["classes"])
        self.columns = dict(columns)

    def __repr__(self) -> str:
        return f"<ResidentModel {self.name}: {self.task} from {', '.join(self.columns)}>"

    def predict(self, rows: Any) -> Predicted:
        """Answer rows, line for line. One that can't be answered keeps its line, and a warning says why.

        Args:
            rows: A list of rows, a DataFrame, or one row. A row is a dict by column, a list in the order of
                `columns`, or the cell of the only column. An image is a path, a file's bytes or a PIL image.

        Returns:
            An answer and the probabilities for each row. Its ids are the rows' places, from "0".
        """
        rows = as_rows(rows, self.columns)
        self._check_columns(rows)
        result = self.answer(rows)
        self.warn_of_odd_cells(rows)
        result.warn_of_gaps()
        return result

    def warn_of_odd_cells(self, rows: Iterable[Any]) -> None:  # noqa: B027
        """Name the table's values that are unlike train's, if it reads any."""

    def answer(self, rows: Sequence[Any]) -> Predicted:
        """`predict` for a list, without its warnings. A row that lacks a column is skipped like any other."""
        outputs, skipped, partial = self.outcomes(rows)
        answered = np.array([place for place in range(len(rows)) if place not in skipped], int)
        reasons = {str(place): skipped[place] for place in sorted(skipped)}
        lacks = {str(place): reason for place, reason in partial.items()}
        return Predicted.from_outputs(np.arange(len(rows)).astype(str), outputs, self.task, answered, reasons, lacks)

    @abstractmethod
    def outcomes(self, rows: Sequence[Any]) -> Outcomes:
        """Run the model on the rows that it can answer."""

    def _read(self, rows: Sequence[Any]) -> tuple[dict[int, Cells], dict[int, str]]:
        """By place, the cells of each row that can be read, and why each other can't."""
        readable = {}
        skipped = {}
        for place, row in enumerate(rows):
            try:
                readable[place] = self._cells(row)
            except InputError as error:
                skipped[place] = error.args[0]
        return readable, skipped

    def _cells(self, row: Any) -> Cells:
        cells: Cells = {}
        for column, cell in named_cells(row, self.columns).items():
            try:
                cells[column] = read_cell(cell, column, self.columns[column])
            except EmptyCellError:
                if not self.takes_blanks:
                    raise
                cells[column] = None
        if self.takes_blanks and all(map(_is_blank, cells.values())):
            raise InputError("every cell is empty")
        return cells

    def _check_columns(self, rows: Sequence[Any]) -> None:
        """Rows that all lack a column are the caller's mistake, and not the data's."""
        problem = None
        for row in rows:
            try:
                named_cells(row, self.columns)
                return
            except MissingColumnError as error:
                problem = problem or error.args[0]
        if problem:
            raise InputError(f"No row can be answered: {problem}. Give dicts with {', '.join(self.columns)}.")


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
