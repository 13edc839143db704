"""A grid of any number of settings, laid out in rows and columns."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import decimal_places
from featurestore.reports.contents import winner
from featurestore.reports.tables import setting
from featurestore.scores.score import Score

MAX_VALUES = 20
MAX_CELLS = 400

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
    trimmed: list[str]  # settings of which only the best values are shown
    score: Score
    places: int  # that its values are shown to
    worst: float  # as merits
    best: float

    def value(self, candidate: dict[str, Any]) -> float:
        return candidate[f"val_{self.score.name}"]

    def shade(self, candidate: dict[str, Any]) -> float:
        return (self.score.merit(self.value(candidate)) - self.worst) / (self.best - self.worst or 1)


def heat_map(run: Run) -> HeatMap | None:
    """The val scores of a run's candidates, or None when there was nothing to choose from."""
    score = run.chosen_by
    key = f"val_{score.name}"
    scored = [each for each in run.candidates if each.get(key) is not None]
    chosen = winner(run)
    ranked = sorted(scored, key=lambda each: (each is not chosen, bool(each.get("pruned")), -score.merit(each[key])))
    tried = {name: _values(scored, name) for name in run.settings}
    axes = {name: _best(values, _values(ranked, name)) for name, values in tried.items() if len(values) > 1}
    if not axes:
        return None
    folded: list[str] = []
    while math.prod(map(len, axes.values())) > MAX_CELLS:
        folded.append(axes.popitem()[0])
    cells = {tuple(setting(each["settings"].get(name)) for name in axes): each for each in reversed(ranked)}
    row_names = list(axes)[: len(axes) // 2]
    column_names = list(axes)[len(axes) // 2 :]
    merits = [score.merit(each[key]) for each in cells.values() if each is chosen or not each.get("pruned")]
    return HeatMap(
        row_names,
        column_names,
        rows=list(itertools.product(*(axes[name] for name in row_names))),
        columns=list(itertools.product(*(axes[name] for name in column_names))),
        cells=cells,
        winner=chosen,
        folded=folded,
        trimmed=[name for name in axes if len(tried[name]) > MAX_VALUES],
        score=score,
        places=decimal_places(run, score.name),
        worst=min(merits),
        best=max(merits),
    )


def _values(candidates: list[dict[str, Any]], name: str) -> list[str]:
    return list(dict.fromkeys(setting(each["settings"].get(name)) for each in candidates))


def _best(values: list[str], best_first: list[str]) -> list[str]:
    return [value for value in values if value in best_first[:MAX_VALUES]]
