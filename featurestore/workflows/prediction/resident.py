"""Labelling with a resident model: texts and images that are given outright, and a package's new table."""

import os
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.evaluation.predicted import Predicted
from featurestore.serving.models.model import ResidentModel
from featurestore.serving.rows import WINDOW, is_one_row, table_rows
from featurestore.util.arrays.strings import for_caller
from featurestore.util.names import slug
from featurestore.util.progress import progress_bar
from featurestore.workflows.prediction.new_table import Like, read_new_table
from featurestore.workflows.prediction.stored_rows import FIRST_ROWS, with_first_cells


def label_given(model: ResidentModel, text: Any, image: Any) -> Predicted:
    """Each text or image is a row, or a row's cell. A column that is given once stands in every row."""
    _check_embeds(model)
    images = [column for column, kind in model.columns.items() if kind == "image"]
    texts = [column for column in model.columns if column not in images]
    cells = _by_column("text", text, texts) | _by_column("image", image, images)
    count = max(map(len, cells.values()))
    for column, given in cells.items():
        if not given and not (model.takes_blanks or model.columns[column] == "value"):
            flag = "image" if column in images else "text"
            named = f"{column}=" if len(images if column in images else texts) > 1 else ""
            raise InputError(f"{model.name} also needs the column {column}. Give --{flag} '{named}...'.")
        if len(given) not in (0, 1, count):
            raise InputError(f"There are {count} rows, and {len(given)} cells for {column}. Give one, or one a row.")
    rows = [
        {column: given[at % len(given)] if given else None for column, given in cells.items()} for at in range(count)
    ]
    result = model.answer(rows)
    if len(result.skipped) == count:
        raise InputError(f"No row can be labelled. The first: {result.skipped['0']}.")
    model.warn_of_odd_cells(rows)
    return replace(
        result, first_cells=[{name: _shown(row[name]) for name in model.columns} for row in rows[:FIRST_ROWS]]
    )


def label_table(
    model: ResidentModel, table: str | os.PathLike[str], split: str | None, reading: dict[str, Any]
) -> Predicted:
    _check_embeds(model)
    kinds = model.columns
    like = Like("new", [column for column in kinds if kinds[column] == "image"], model.id_column)
    values = [column for column in kinds if kinds[column] == "value"]
    shown = [column for column in kinds if column not in values]
    dataset, split = read_new_table(table, like, shown, split, reading, values)
    ids = dataset.rows(split).ids
    pieces: list[Predicted] = []
    skipped: dict[str, str] = {}
    partial: dict[str, str] = {}
    with progress_bar(model.name, len(ids)) as bar:
        for rows in table_rows(dataset, kinds, split, np.arange(len(ids))):
            start = len(pieces) * WINDOW
            pieces.append(model.answer(rows))
            skipped |= {ids[start + int(place)]: reason for place, reason in pieces[-1].skipped.items()}
            partial |= {ids[start + int(place)]: reason for place, reason in pieces[-1].partial.items()}
            bar.update(len(rows))
    model.warn_of_odd_cells(chain.from_iterable(table_rows(dataset, kinds, split, np.arange(len(ids)))))
    shares = [piece.probabilities for piece in pieces if piece.probabilities is not None]
    result = replace(
        pieces[0],
        ids=for_caller(ids),
        predicted=np.concatenate([piece.predicted for piece in pieces]),
        probabilities=np.concatenate(shares) if shares else None,
        skipped=skipped,
        partial=partial,
    )
    return with_first_cells(result, dataset, split, list(kinds))


def _check_embeds(model: ResidentModel) -> None:
    for column, kind in model.columns.items():
        if kind == "vector":
            raise InputError(f"{column} was imported, so no recipe can embed new rows. Give its vectors to `load`.")


def _by_column(flag: str, given: Any, columns: list[str]) -> dict[str, list[Any]]:
    """The values of one flag. Where several columns could be meant, each is written as COLUMN=VALUE."""
    values = [given] if is_one_row(given) else list(given)
    if values and not columns:
        raise InputError(f"The run reads no {flag}. Leave out --{flag}.")
    if len(columns) == 1:
        return {columns[0]: values}
    cells: dict[str, list[Any]] = {column: [] for column in columns}
    for value in values:
        name, sign, cell = str(value).partition("=")
        if not sign or slug(name) not in cells:
            example = " ".join(f"--{flag} '{column}=...'" for column in columns)
            raise InputError(f"The run reads several columns, so say which each {flag} is: {example}.")
        cells[slug(name)].append(cell)
    return cells


def _shown(cell: Any) -> str | None:
    if cell is None:
        return None
    return os.fspath(cell) if isinstance(cell, str | os.PathLike) else "(an image)"
