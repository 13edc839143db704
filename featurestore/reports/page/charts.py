"""The page's plots and confusion matrices, from runs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.datasets.tasks import as_numbers
from featurestore.errors import InputError
from featurestore.evaluation.runs.arrays import PREDICTIONS, Predictions
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import decimal_places, describe_interval, number
from featurestore.models.views import View
from featurestore.reports.contents import Report, winner
from featurestore.reports.failures import Failures
from featurestore.reports.page.plots import STYLES, Axis, Plot, Point, Series
from featurestore.reports.tables import Mark, method
from featurestore.scores.metrics import NO_ANSWER

MAX_CLASSES = 12  # in a confusion matrix; with more, the weakest classes and most confused pairs stand in for it
SCATTERED_ROWS = 400
BINS = 20


def marks_axis(title: str, marks: Iterable[Mark | None], steps: int = 4) -> Axis:
    """An axis that spans some values and their intervals."""
    values = [value for mark in marks if mark for value in (mark.value, *(mark.interval or ()))]
    return Axis.spanning(title, values, steps)


def score_axis(report: Report) -> Axis:
    """An axis that spans every mark of the interval plot."""
    name = report.score.name
    scores = [report.runs[0].baseline.get(name), report.runs[0].guessing.get(name), *report.published]
    for run in report.runs:
        scores += [run.test_score, *run.interval]
        if run.control:
            scores.append(run.control.get(name))
    return Axis.spanning(report.score.title, scores)


def learning_curves(run: Run) -> list[Plot]:
    """A plot of the losses, and one of the score that chose."""
    score = run.chosen_by
    score_curve = f"val_{score.name}"
    losses = {name.removesuffix("_loss"): values for name, values in run.curves.items() if name != score_curve}
    panels = {"loss": losses, f"val {score.title}": {"val": run.curves.get(score_curve, [])}}
    return list(filter(None, (_curves(run, title, lines) for title, lines in panels.items())))


def _curves(run: Run, title: str, lines: dict[str, list[float | None]]) -> Plot | None:
    series = []
    for name in sorted(lines, key=lambda name: name != "val"):
        points = [Point(step, value) for step, value in enumerate(lines[name], 1) if value is not None]
        if points:
            series.append(Series(name if len(lines) > 1 else "", points, dashed=name != "val"))
    if not series:
        return None
    epoch = winner(run).get("best_epoch")
    steps = range(1, max(map(len, lines.values())) + 1)
    x = Axis.naming("epoch" if epoch else "validation", {step: str(step) for step in steps}, 7)
    y = Axis.spanning(title, (point.y for each in series for point in each.points), 4)
    val_losses = {step: loss for step, loss in enumerate(run.curves.get("val_loss", []), 1) if loss is not None}
    kept = epoch or min(val_losses, key=val_losses.__getitem__, default=None)
    return Plot(x, y, series, [(Point(kept, y.low), Point(kept, y.high))] if kept else [])


def _scored(x: float, run: Run, ringed: bool = False) -> Point:
    places = decimal_places(run)
    note = f"{run.setup}, {method(run)}: {number(run.test_score, places)} {describe_interval(run.interval, places)}"
    return Point(x, run.test_score, run.interval, note, ringed)


def _score_plot(x: Axis, lines: dict[str, list[Point]], title: str, name: str = "") -> Plot:
    """Of the first lines, which are the best, if there are more than can be told apart."""
    shown = list(lines.items())[: len(STYLES)]
    series = [Series(name, sorted(points, key=lambda point: point.x), marks=0.8) for name, points in shown]
    y = marks_axis(f"test {title}", (Mark(point.y, point.interval) for each in series for point in each.points), 5)
    if len(lines) > len(shown):
        name = f"{name} The best {len(shown)} of {len(lines)} lines."
    return Plot(x, y, series, name=name)


def few_shot_curve(runs: Sequence[Run]) -> Plot | None:
    """The score against the number of labelled rows, on a logarithmic axis, with a line for each setup."""
    lines = defaultdict(list)
    ticks = {}
    for run in runs:
        if run.shots:
            place = math.log2(run.shots)
            ticks[place] = f"{run.shots:,}"
            lines[f"{run.setup} · {method(run, shots=False)}"].append(_scored(place, run))
    if len(ticks) < 2:
        return None
    title = "labelled rows" if runs[0].task == "regression" else "labelled rows for each label"
    return _score_plot(Axis.naming(title, ticks), lines, runs[0].scorer.title)


def layer_curves(runs: Sequence[Run]) -> list[Plot]:
    """The score against the layer, with a line for each pooling: a plot for each setup that was run on several."""
    setups = defaultdict(list)
    for run in runs:
        if view := _view(run):
            setup = re.sub(rf":{re.escape(str(view))}(?![\w-])", "", run.setup)
            setups[f"{setup} · {method(run)}"].append((view, run))
    return [_layers(name, found) for name, found in setups.items() if len({view.layer for view, _ in found}) > 1]


def _view(run: Run) -> View | None:
    """The view that all of a run's features have."""
    names = {feature["view"] for feature in run.features}
    if len(names) != 1:
        return None
    try:
        return View.parse(names.pop())
    except InputError:  # imported vectors can have any name
        return None


def _layers(name: str, found: list[tuple[View, Run]]) -> Plot:
    numbers = sorted({view.layer for view, _ in found if view.layer is not None})
    # A run doesn't say how deep its model is, so the output stands one usual step past the deepest layer.
    output = numbers[-1] + (int(np.median(np.diff(numbers))) if len(numbers) > 1 else 1)
    best = found[0][1]
    lines = defaultdict(list)
    ticks: dict[float, str] = {}
    for view, run in found:
        place = output if view.layer is None else view.layer
        ticks[place] = "output" if view.layer is None else str(view.layer)
        lines[view.pooling].append(_scored(place, run, ringed=run is best))
    return _score_plot(Axis.naming("layer", ticks, 13), lines, best.scorer.title, name)


def regression_plots(run: Run) -> list[Plot]:
    """Predictions against the truth, and a histogram of the errors."""
    rows = Predictions(**run.arrays(PREDICTIONS))
    truth = as_numbers(rows.labels)
    predicted = as_numbers(rows.predicted)
    sample = np.random.default_rng(0).permutation(len(truth))[:SCATTERED_ROWS]
    tenths = np.quantile(truth, np.linspace(0, 1, 11)[1:-1]).searchsorted(truth)
    means = [Point(truth[tenths == each].mean(), predicted[tenths == each].mean()) for each in np.unique(tenths)]
    dots = list(map(Point, truth[sample].tolist(), predicted[sample].tolist()))
    values = [value for point in (*dots, *means) for value in (point.x, point.y)]
    x = Axis.spanning("true value", values)
    y = Axis.spanning("predicted value", values)
    which = "rows" if len(sample) == len(truth) else f"{len(sample)} of {len(truth):,} rows"
    series = [Series(which, dots, line=False, marks=0.4), Series("mean of each tenth", means, marks=0.6)]
    return [Plot(x, y, series, [(Point(x.low, y.low), Point(x.high, y.high))]), _histogram(predicted - truth)]


def _histogram(errors: np.ndarray) -> Plot:
    x = Axis.spanning("predicted minus true", [errors.min(), errors.max(), 0])
    counts, edges = np.histogram(errors, BINS, (x.low, x.high))
    outline = list(map(Point, np.repeat(edges, 2).tolist(), [0, *np.repeat(counts, 2).tolist(), 0]))
    y = Axis.spanning("rows", [0, max(counts.max(), 4)], 4)
    return Plot(x, y, [Series("", outline)], [(Point(0, y.low), Point(0, y.high))])


def precision_and_recall(failures: Failures) -> Plot:
    """A mark for each label. One that was never given, or that no row has, lies on an axis."""
    points = [
        Point(each.recall or 0, each.precision or 0, note=f"{each.label}: F1 {number(each.f1)} on {each.true:,} rows")
        for each in failures.labels
    ]
    series = Series("", points, line=False, marks=0.7)
    return Plot(Axis.spanning("recall", [0, 1]), Axis.spanning("precision", [0, 1]), [series])


@dataclass(frozen=True)
class Confusion:
    columns: list[str]
    rows: dict[str, list[int]]  # by true label


def confusion(run: Run) -> Confusion | None:
    """A run's confusion matrix, if it has one that can be read."""
    if run.task != "classes" or len(run.f1) > MAX_CLASSES:
        return None
    columns = sorted(run.f1)
    if run.n_answered < run.n_test:
        columns.append(NO_ANSWER)
    rows = {label: [run.confusion[label].get(column, 0) for column in columns] for label in sorted(run.confusion)}
    return Confusion(columns, rows)
