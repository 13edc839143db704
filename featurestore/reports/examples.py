"""The data behind the page's script: test rows with their cells, and what each run made of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from featurestore.datasets.cells import Cell, ImageRef
from featurestore.errors import DamagedError, NotFoundError, warn
from featurestore.evaluation.runs.run import Run
from featurestore.reports.contents import clipped
from featurestore.reports.outcomes import MAP_ROWS, NOT_SCORED, Outcomes, TestRow
from featurestore.reports.thumbnails import thumbnails
from featurestore.reports.vector_map import VectorMaps
from featurestore.store import Store
from featurestore.util.joins import positions_of
from featurestore.util.strings import as_objects

CELL_LETTERS = 500

Source = tuple[str, int, str]  # a split of one version of a table
Cells = tuple[tuple[str, Cell], ...]


def examples(store: Store, runs: Sequence[Run]) -> tuple[dict[str, Any], list[str]]:
    """The data, and notes on what is missing from it. All of its row numbers are places in `ids`."""
    outcomes = Outcomes(runs)
    maps = VectorMaps(store)
    rows = [outcomes.rows[row] for row in outcomes.shown.tolist()]
    sources = list(dict.fromkeys(map(_source, runs)))
    contents, notes = _contents(store, sources, rows)
    for note in notes:
        warn(note)
    return {
        "answers": outcomes.answers,
        "ids": [row.id for row in rows],
        "truth": outcomes.truth[outcomes.shown].tolist(),
        "pairs": outcomes.pair_counts(),
        "runs": [
            {"source": sources.index(_source(run)), "rows": run.n_test, **_answers(outcomes, index, run, maps)}
            for index, run in enumerate(runs)
        ],
        **contents,
    }, notes


def _source(run: Run) -> Source:
    return run.dataset, run.dataset_version, run.test_split


def _answers(outcomes: Outcomes, index: int, run: Run, maps: VectorMaps) -> dict[str, Any]:
    predicted = outcomes.predicted[index]
    confidence = outcomes.confidence[index, outcomes.shown]
    mapped = np.flatnonzero(predicted[:MAP_ROWS] != NOT_SCORED)
    return {
        "predicted": predicted[outcomes.shown].tolist(),
        "percent": None if np.isnan(confidence).all() else np.nan_to_num(confidence * 100).round().astype(int).tolist(),
        "mistakes": positions_of(outcomes.mistakes[index], outcomes.shown).tolist(),
        "mapped": positions_of(mapped, outcomes.shown).tolist(),
        "map": maps.of(run, [outcomes.rows[row].id for row in mapped.tolist()]),
    }


def _contents(store: Store, sources: list[Source], rows: list[TestRow]) -> tuple[dict[str, Any], list[str]]:
    """The rows' cells and pictures, as in the version that each run read. Those that versions share are held once."""
    distinct: dict[Cells, int] = {(): 0}
    numbers = np.zeros((len(sources), len(rows)), int)
    notes = []
    for index, source in enumerate(sources):
        try:
            for place, cells in _cells(store, source, rows).items():
                numbers[index, place] = distinct.setdefault(cells, len(distinct))
        except (NotFoundError, DamagedError):
            notes.append(
                f"The table {source[0]} v{source[1]} is missing or damaged, so its rows are shown by id alone."
            )
    urls, picture_notes = thumbnails(cell for cells in distinct for _, cell in cells if isinstance(cell, ImageRef))
    pictures: dict[Cell, int] = {image: number for number, image in enumerate(urls)}
    plain = [
        [(column, pictures.get(cell, cell)) for column, cell in cells if isinstance(cell, str) or cell in pictures]
        for cells in distinct
    ]
    contents = {"sources": numbers.tolist(), "cells": plain, "pictures": list(urls.values())}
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
