"""Scores by slice: on the test rows that share a cell, or a range of numbers, in some column."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.probes.inputs.blocks import numbers_in
from featurestore.scores.draws import Draws, mean_interval, mean_scores
from featurestore.scores.score import Score
from featurestore.scores.targets import Target
from featurestore.util.joins import positions_of
from featurestore.util.strings import as_objects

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
        names = slice_names(strings)
        own: list[dict[str, Any]] = []
        for name in sorted(set(names.tolist())):
            rows = names == name
            answers = [each.where(rows) for each in draws]
            scores = mean_scores(answers, target)
            bounds = mean_interval(score, answers, None if groups is None else groups[rows])
            interval = list(bounds) if score.name in scores and all(map(math.isfinite, bounds)) else None
            size = int(rows.sum())
            own.append({"column": column, "value": name, "n_test": size, "scores": scores, "interval": interval})
        records += sorted(own, key=lambda each: (each["interval"] is None, score.merit(each["scores"].get(score.name))))
    return records


def slice_names(cells: np.ndarray) -> np.ndarray:
    """Each row's slice: its cell, or the range that its number lies in. The rarest of very many share one."""
    names = [cell.strip() for cell in cells.tolist()]
    numbers, _ = numbers_in(set(names))
    if len(numbers) > MOST_NUMBERS:
        ranges = _ranges(numbers, [numbers[name] for name in names if name in numbers])
        names = [ranges.get(name, name) for name in names]
    counts = Counter(sorted(names))
    if len(counts) > MOST_SLICES:
        kept = dict(counts.most_common(MOST_SLICES - 1))
        names = [name if name in kept else OTHERS for name in names]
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
