"""A resident model of a run that classifies vectors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from featurestore.engine.resident import Content, ResidentEncoder
from featurestore.errors import InputError
from featurestore.probes.saved import Restored
from featurestore.serving.models.model import Cells, Outcomes, ResidentModel
from featurestore.serving.rows import Kind, content_of, named_cells, read_cell
from featurestore.util.arrays.strings import as_objects
from featurestore.util.arrays.tokens import is_token_view

ROWS_AT_ONCE = 4096


class Feature(msgspec.Struct, frozen=True):
    """Where one of a run's features comes from. An imported one has no encoder, and its column holds the vector."""

    name: str
    columns: list[str]
    width: int
    encoder: str | None = None
    tower: str = ""
    view: str = ""

    def blank(self, rows: int) -> np.ndarray:
        """Room for some rows' vectors, or for their tokens."""
        if is_token_view(self.view):
            return np.empty((rows, 1), object)
        return np.full((rows, self.width), np.nan, np.float32)

    def content(self, cells: Cells) -> Content | None:
        """What its encoder is shown of a row, unless a cell is blank."""
        shown = [cells[column] for column in self.columns]
        return None if any(cell is None for cell in shown) else content_of(shown)


class Inputs(NamedTuple):
    """What the classifier is given of some rows."""

    rows: int
    vectors: list[np.ndarray]  # for each feature, with NaN where a row lacks it
    cells: dict[str, np.ndarray]  # of the columns that it reads itself


def comparable(vectors: np.ndarray) -> np.ndarray:
    """A feature's vectors as numbers. Each row's tokens are stood for by their mean."""
    if vectors.dtype != object:
        return vectors
    return np.array([row.vectors.mean(axis=0) for row in vectors[:, 0]], np.float32)


class VectorModel(ResidentModel):
    def __init__(
        self,
        name: str,
        version: str,
        columns: Mapping[str, Kind],
        features: Sequence[Feature],
        encoders: Mapping[str, ResidentEncoder],
        classifier: Restored,
    ) -> None:
        super().__init__(name, version, classifier.facts, columns)
        self.features = features
        self.encoders = encoders
        self.classifier = classifier
        self.takes_blanks = classifier.takes_missing

    def inputs(self, rows: Sequence[Any]) -> tuple[Inputs, dict[int, str]]:
        """The inputs of the rows that have them, in order; and by place, why each other has none."""
        readable, skipped = self._read(rows)
        return self._inputs(len(rows), readable, skipped), skipped

    def _inputs(self, count: int, readable: dict[int, Cells], skipped: dict[int, str]) -> Inputs:
        """Rows that turn out to have no inputs are added to `skipped`."""
        vectors = [feature.blank(count) for feature in self.features]
        self._take_imported(readable, vectors, skipped)
        self._embed(readable, vectors, skipped)
        kept = [place for place in readable if place not in skipped]
        cells = {name: as_objects(readable[place][name] or "" for place in kept) for name in self.classifier.columns}
        return Inputs(len(kept), [matrix[kept] for matrix in vectors] if skipped else vectors, cells)

    def probabilities(self, inputs: Inputs) -> np.ndarray:
        """A column for each class, or one with the predicted numbers."""
        joined = np.hstack([np.empty((inputs.rows, 0), np.float32), *inputs.vectors])
        return self.classifier.probabilities(joined, inputs.cells)

    def outcomes(self, rows: Sequence[Any]) -> Outcomes:
        probabilities = []
        skipped: dict[int, str] = {}
        partial: dict[int, str] = {}
        for start in range(0, max(1, len(rows)), ROWS_AT_ONCE):
            window = rows[start : start + ROWS_AT_ONCE]
            readable, reasons = self._read(window)
            probabilities.append(self.probabilities(self._inputs(len(window), readable, reasons)))
            skipped |= {start + place: reason for place, reason in reasons.items()}
            for place, cells in readable.items():
                blanks = [column for column, cell in cells.items() if cell is None]
                if blanks and place not in reasons:
                    partial[start + place] = f"{blanks[0]} is empty"
        return Outcomes(self.classifier.outputs(np.concatenate(probabilities)), skipped, partial)

    def warn_of_odd_cells(self, rows: Iterable[Any]) -> None:
        values: dict[str, set[str]] = {block.column: set() for block in self.classifier.table_blocks}
        if not values:
            return
        for row in rows:
            with suppress(InputError):  # such a row is skipped, with a reason of its own
                cells = named_cells(row, self.columns)
                for column, seen in values.items():
                    seen.add(read_cell(cells[column], column, "value"))
        self.classifier.warn_of_odd_cells({column: as_objects(sorted(seen)) for column, seen in values.items()})

    def _take_imported(self, readable: dict[int, Cells], vectors: list[np.ndarray], skipped: dict[int, str]) -> None:
        for feature, matrix in zip(self.features, vectors, strict=True):
            for place, cells in readable.items() if feature.encoder is None else ():
                vector = cells[feature.columns[0]]
                if vector is not None and len(vector) != feature.width:
                    skipped[place] = f"{feature.name} must have {feature.width} numbers, not {len(vector)}"
                elif vector is not None:
                    matrix[place] = vector

    def _embed(self, readable: dict[int, Cells], vectors: list[np.ndarray], skipped: dict[int, str]) -> None:
        """Fill in the features that have encoders. All that one tower is shown goes through it together."""
        asked = defaultdict(list)
        for feature, matrix in zip(self.features, vectors, strict=True):
            for place, cells in readable.items() if feature.encoder else ():
                if content := feature.content(cells):
                    asked[str(feature.encoder), feature.tower].append((content, feature, matrix, place))
        for (encoder, tower), requests in asked.items():
            outcomes = self.encoders[encoder].embed(tower, [request[0] for request in requests])
            for (_, feature, matrix, place), outcome in zip(requests, outcomes, strict=True):
                if isinstance(outcome, str):
                    skipped.setdefault(place, f"{', '.join(feature.columns)}: {outcome}")
                else:
                    matrix[place] = outcome[feature.view]
