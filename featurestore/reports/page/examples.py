"""The data behind the page's script: rows with their cells, and what each run made of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from featurestore.datasets.cells import Cell, ImageRef
from featurestore.datasets.tasks import Task, as_numbers, as_sets
from featurestore.errors import DamagedError, NotFoundError, warn
from featurestore.evaluation.runs.arrays import PREDICTIONS, Predictions
from featurestore.evaluation.runs.run import Run
from featurestore.reports.contents import Report
from featurestore.reports.page.outcomes import MAP_ROWS, Outcomes, TestRow
from featurestore.reports.page.plots import STYLES
from featurestore.reports.page.thumbnails import thumbnails
from featurestore.reports.page.vector_map import VectorMaps
from featurestore.reports.tables import clipped
from featurestore.store import Store
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects

CELL_LETTERS = 500
LARGE_ERRORS = 0.1  # the share of a regression's rows that its map shows as mistakes

Source = tuple[str, int, str]  # a split of one version of a table
Cells = tuple[tuple[str, Cell], ...]


def examples(report: Report) -> tuple[dict[str, Any], list[str]]:
    """The data, and notes on what is missing from it. All of its row numbers are places in `truth`."""
    runs = report.runs
    outcomes = Outcomes(runs)
    maps = VectorMaps(report.store)
    rows = [outcomes.rows[row] for row in outcomes.shown.tolist()]
    labels = _Labels(runs)
    sources = list(dict.fromkeys(map(_source, runs)))
    data = {
        "task": runs[0].task,
        "styles": STYLES,
        "labels": list(labels.numbers),
        "truth": labels.encode(row.label for row in rows),
        "pairs": outcomes.pair_counts(),
        "runs": [
            {"source": sources.index(_source(run)), "rows": run.n_test, **_answers(outcomes, index, run, labels, maps)}
            for index, run in enumerate(runs)
        ],
    }
    if not report.rows:
        return data, []
    leader = runs[0]
    suspects = [TestRow(leader.dataset, each["split"], each["id"], each["label"]) for each in report.suspected.rows]
    contents, notes = _contents(report.store, sources, rows, suspects)
    for note in notes:
        warn(note)
    return data | contents | {"ids": [row.id for row in rows], "suspects": report.suspected.rows}, notes


class _Labels:
    """Writes a label for the script: as a number in regression, and else as a list of places among the names."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.task: Task = runs[0].task
        self.numbers = {name: number for number, name in enumerate(sorted({name for run in runs for name in run.f1}))}

    def names(self, labels: Iterable[str]) -> list[tuple[str, ...]]:
        return as_sets(labels) if self.task == "multilabel" else [(label,) if label else () for label in labels]

    def encode(self, labels: Iterable[str]) -> list[Any]:
        if self.task == "regression":
            return _rounded(as_numbers(labels))
        return [[self.numbers[name] for name in names] for names in self.names(labels)]


def _rounded(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else float(f"{value:.7g}") for value in values.tolist()]


def _source(run: Run) -> Source:
    return run.dataset, run.dataset_version, run.test_split


def _answers(outcomes: Outcomes, index: int, run: Run, labels: _Labels, maps: VectorMaps) -> dict[str, Any]:
    scored = Predictions(**run.arrays(PREDICTIONS))
    errors = outcomes.errors[index]
    positions = outcomes.positions[index, outcomes.shown]
    predicted = np.where(positions >= 0, scored.predicted[positions], "")
    mapped = np.flatnonzero(~np.isnan(errors[:MAP_ROWS]))
    percent = None
    if scored.probabilities is not None:
        columns = {name: column for column, name in enumerate(run.classes)}
        shares = np.nan_to_num(scored.probabilities[positions] * 100).round().astype(int)
        given = zip(shares, labels.names(predicted), strict=True)
        percent = [[int(row[columns[name]]) for name in names] for row, names in given]
    return {
        "predicted": labels.encode(predicted),
        "percent": percent,
        "errors": _rounded(errors[outcomes.shown]),
        "tolerance": float(np.nanquantile(errors, 1 - LARGE_ERRORS)) if run.task == "regression" else 0,
        "weakest": labels.numbers[min(run.support, key=run.f1.__getitem__)] if run.support else 0,
        "mistakes": positions_of(outcomes.mistakes[index], outcomes.shown).tolist(),
        "mapped": positions_of(mapped, outcomes.shown).tolist(),
        "map": maps.of(run, [outcomes.rows[row].id for row in mapped.tolist()]),
    }


def _contents(
    store: Store, sources: list[Source], rows: list[TestRow], suspects: list[TestRow]
) -> tuple[dict[str, Any], list[str]]:
    """The rows' cells and pictures, as in the version that each run read. Those that versions share are held once."""
    distinct: dict[Cells, int] = {(): 0}
    notes = []

    def numbered(wanted: list[TestRow], among: Iterable[Source]) -> list[int]:
        numbers = [0] * len(wanted)
        for source in among:
            try:
                for place, cells in _cells(store, source, wanted).items():
                    numbers[place] = distinct.setdefault(cells, len(distinct))
            except (NotFoundError, DamagedError):
                name, version, _ = source
                notes.append(f"The table {name} v{version} is missing or damaged, so its rows are shown by id alone.")
        return numbers

    newest = dict.fromkeys((row.dataset, store.dataset(row.dataset).version, row.split) for row in suspects)
    contents: dict[str, Any] = {"suspected": numbered(suspects, newest)}
    contents["sources"] = [numbered(rows, [source]) for source in sources]
    urls, picture_notes = thumbnails(cell for cells in distinct for _, cell in cells if isinstance(cell, ImageRef))
    pictures: dict[Cell, int] = {image: number for number, image in enumerate(urls)}
    contents["pictures"] = list(urls.values())
    contents["cells"] = [
        [(column, pictures.get(cell, cell)) for column, cell in cells if isinstance(cell, str) or cell in pictures]
        for cells in distinct
    ]
    return contents, [*dict.fromkeys(notes), *picture_notes]


def _cells(store: Store, source: Source, rows: list[TestRow]) -> dict[int, Cells]:
    name, version, split = source
    table = store.dataset(name, version)
    places = np.flatnonzero([(row.dataset, row.split) == (name, split) for row in rows])
    positions = positions_of(as_objects([rows[place].id for place in places]), table.rows(split).ids)
    found = table.cells(split, positions[positions >= 0])
    return {
        place: tuple((column, _short(cell)) for column, cell in cells.items() if cell)
        for place, cells in zip(places[positions >= 0].tolist(), found, strict=True)
    }


def _short(cell: Cell) -> Cell:
    return clipped(cell, CELL_LETTERS) if isinstance(cell, str) else cell
