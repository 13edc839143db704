"""Scores by slice: on the test rows that share a cell, or a range of numbers, in some column."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.probes.inputs.blocks import numbers_in
from featurestore.scores.catalog import scores_for
from featurestore.scores.draws import Draws, mean_interval
from featurestore.scores.score import Score
from featurestore.scores.targets import Target
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects

MOST_NUMBERS = 20  # a column with more distinct numbers is cut into ranges
RANGES = 5
MOST_SLICES = 200
OTHERS = "(all others)"


def cells_of(dataset: Dataset, split: str, ids: np.ndarray, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Some rows' strings in each of some columns."""
    if not columns:
        return {}
    positions = positions_of(ids, dataset.rows(split).ids)
    return {dataset.column_name(column): dataset.column(column, split)[positions] for column in columns}


def slice_scores(
    cells: Mapping[str, np.ndarray], draws: Draws, groups: np.ndarray | None, target: Target, score: Score
) -> list[dict[str, Any]]:
    """A record for each slice of each column, the weakest first. `cells` has each column's strings on the test rows."""
    records = []
    for column, strings in cells.items():
        own: list[dict[str, Any]] = []
        for name, rows in slice_rows(strings).items():
            answers = [each.where(rows) for each in draws]
            scores = _mean_scores(answers, target)
            bounds = mean_interval(score, list(map(score.in_slice, answers)), None if groups is None else groups[rows])
            interval = list(bounds) if score.name in scores and all(map(math.isfinite, bounds)) else None
            size = len(rows)
            own.append({"column": column, "value": name, "n_test": size, "scores": scores, "interval": interval})
        records += sorted(own, key=lambda each: (each["interval"] is None, score.merit(each["scores"].get(score.name))))
    return records


def _mean_scores(draws: Draws, target: Target) -> dict[str, float]:
    """Each score that every draw has on a slice."""
    means = {
        name: float(np.mean([score(score.in_slice(answers)) for answers in draws]))
        for name, score in scores_for(target).items()
        if all(map(score.can_measure, draws))
    }
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def slice_rows(cells: np.ndarray) -> dict[str, np.ndarray]:
    """The positions of each slice's rows, by its name. In a column of sets, a row is in the slice of each label."""
    lists = {cell: _as_names(cell) for cell in set(cells.tolist()) - {""}}
    members = defaultdict(list)
    if lists and None not in lists.values():
        for row, cell in enumerate(cells.tolist()):
            for name in lists.get(cell) or [""]:
                members[name].append(row)
    else:
        for row, name in enumerate(slice_names(cells).tolist()):
            members[name].append(row)
    largest = sorted(members, key=lambda name: (-len(members[name]), name))
    if len(largest) > MOST_SLICES:
        members[OTHERS] = [row for name in largest[MOST_SLICES - 1 :] for row in members.pop(name)]
    return {name: np.unique(members[name]) for name in sorted(members)}


def _as_names(cell: str) -> list[str] | None:
    """The names in a JSON list of strings, as a table holds a set. Any other cell gives None."""
    with suppress(ValueError, RecursionError):
        if cell.startswith("[") and all(isinstance(name, str) for name in json.loads(cell)):
            return json.loads(cell)
    return None


def _moments(texts: Collection[str]) -> dict[str, float]:
    """The texts that are ISO dates or times, each with its seconds since 1970."""
    found = {}
    for text in texts:
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            found[text] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return found


def slice_names(cells: np.ndarray) -> np.ndarray:
    """Each row's slice: its cell, or the range that its number or date lies in."""
    names = [cell.strip() for cell in cells.tolist()]
    numbers, _ = numbers_in(set(names))
    numbers = max(numbers, _moments(set(names)), key=len)
    if len(numbers) > MOST_NUMBERS:
        ranges = _ranges(numbers, [numbers[name] for name in names if name in numbers])
        names = [ranges.get(name, name) for name in names]
    return as_objects(names)


def _ranges(numbers: Mapping[str, float], values: list[float]) -> dict[str, str]:
    """For each number's text, its range, such as "10 to 25". The ranges hold about as many rows each."""
    ends = np.quantile(values, np.arange(1, RANGES) / RANGES, method="lower")
    members = defaultdict(list)
    for text in sorted(numbers, key=lambda text: (numbers[text], text)):
        members[int(np.searchsorted(ends, numbers[text]))].append(text)
    ranges: dict[str, str] = {}
    for texts in members.values():
        ranges |= dict.fromkeys(texts, f"{texts[0]} to {texts[-1]}" if len(texts) > 1 else texts[0])
    return ranges
