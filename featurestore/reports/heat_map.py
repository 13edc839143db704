"""A grid of any number of settings, laid out in rows and columns."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from featurestore.evaluation.runs.run import Run
from featurestore.reports.contents import setting, winner

MAX_VALUES, MAX_CELLS = 20, 400

Values = tuple[str, ...]


@dataclass(frozen=True)
class HeatMap:
    row_names: list[str]
    column_names: list[str]
    rows: list[Values]
    columns: list[Values]
    cells: dict[Values, dict[str, Any]]  # the best candidate, by its row's values and then its column's
    winner: dict[str, Any]
    folded: list[str]  # settings that have no axis: a cell shows the best over them
    cut: list[str]  # settings of which only the best values are shown
    low: float
    high: float

    def shade(self, candidate: dict[str, Any]) -> float:
        return (candidate["val_macro_f1"] - self.low) / (self.high - self.low or 1)


def heat_map(run: Run) -> HeatMap | None:
    """None when there was nothing to choose from."""
    scored = [each for each in run.candidates if each.get("val_macro_f1") is not None]
    chosen = winner(run)
    ranked = sorted(scored, key=lambda each: (each is not chosen, bool(each.get("pruned")), -each["val_macro_f1"]))
    tried = {name: _values(scored, name) for name in run.settings}
    axes = {name: _best(values, _values(ranked, name)) for name, values in tried.items() if len(values) > 1}
    if not axes:
        return None
    folded: list[str] = []
    while math.prod(map(len, axes.values())) > MAX_CELLS:
        folded.append(axes.popitem()[0])
    cells = {tuple(setting(each["settings"].get(name)) for name in axes): each for each in reversed(ranked)}
    names, half = list(axes), len(axes) // 2
    rows, columns = (list(itertools.product(*map(axes.__getitem__, side))) for side in (names[:half], names[half:]))
    cut = [name for name in axes if len(tried[name]) > MAX_VALUES]
    scores = [each["val_macro_f1"] for each in cells.values() if each is chosen or not each.get("pruned")]
    return HeatMap(names[:half], names[half:], rows, columns, cells, chosen, folded, cut, min(scores), max(scores))


def _values(candidates: list[dict[str, Any]], name: str) -> list[str]:
    return list(dict.fromkeys(setting(each["settings"].get(name)) for each in candidates))


def _best(values: list[str], best_first: list[str]) -> list[str]:
    return [value for value in values if value in best_first[:MAX_VALUES]]
