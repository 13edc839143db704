"""The numbers behind the page's interval plot, learning curves and confusion matrices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from featurestore.evaluation.runs.run import Run
from featurestore.reports.contents import Report, winner
from featurestore.scores.metrics import NO_ANSWER

MAX_CLASSES = 12  # in a confusion matrix; more are folded into one row and column
OTHERS = None


class Axis:
    """Round ticks that span some values."""

    def __init__(self, values: Iterable[float], steps: int) -> None:
        ordered = sorted(values)
        low = ordered[0]
        high = max(ordered[-1], ordered[0] + max(0.01, abs(ordered[0]) / 100))
        power = 10.0 ** math.floor(math.log10((high - low) / steps))
        step = next(power * each for each in (1, 2, 5, 10, 20) if power * each >= (high - low) / steps)
        self.ticks = [step * each for each in range(math.floor(low / step), math.ceil(high / step) + 1)]

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return round((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 4)


def score_axis(report: Report) -> Axis:
    """An axis that spans every mark of the interval plot."""
    name = report.score.name
    scores = [report.runs[0].baseline.get(name), report.runs[0].guessing.get(name), *report.published]
    for run in report.runs:
        scores += [run.test_score, *run.interval]
        if run.control:
            scores.append(run.control.get(name))
    return Axis([each for each in scores if each is not None and math.isfinite(each)], 6)


@dataclass(frozen=True)
class Curves:
    """One panel. A line's points are shares of its width and height."""

    title: str
    axis: Axis
    steps: int
    lines: dict[str, list[tuple[float, float]]]
    kept: float | None  # where the best epoch lies


def learning_curves(run: Run) -> list[Curves]:
    """A panel for the losses, and one for the score that chose."""
    score = run.chosen_by
    score_curve = f"val_{score.name}"
    losses = {name.removesuffix("_loss"): values for name, values in run.curves.items() if name != score_curve}
    panels = {"loss": losses, f"val {score.title}": {"val": run.curves.get(score_curve, [])}}
    best = winner(run).get("best_epoch")
    return list(filter(None, (_panel(title, lines, best) for title, lines in panels.items())))


def _panel(title: str, series: dict[str, list[float | None]], best: int | None) -> Curves | None:
    finite = [value for values in series.values() for value in values if value is not None]
    if not finite:
        return None
    axis = Axis(finite, 4)
    steps = max(map(len, series.values()))
    lines = {
        name: [(step / len(values), axis.share(value)) for step, value in enumerate(values, 1) if value is not None]
        for name, values in series.items()
    }
    return Curves(title, axis, steps, lines, best / steps if best else None)


@dataclass(frozen=True)
class Confusion:
    columns: list[str | None]
    rows: dict[str | None, list[int]]  # by true label


def confusion(run: Run) -> Confusion:
    """A run's confusion matrix, with its rarest labels joined."""
    commonest = sorted(run.f1, key=lambda label: -sum(run.confusion.get(label, {}).values()))
    labels: list[str | None] = [*sorted(commonest[:MAX_CLASSES])]
    if len(commonest) > MAX_CLASSES:
        labels.append(OTHERS)
    columns = [*labels, NO_ANSWER] if run.n_answered < run.n_test else labels
    places = {label: place for place, label in enumerate(columns)}
    rows = {label: [0] * len(columns) for label in labels}
    for truth, counts in run.confusion.items():
        for predicted, count in counts.items():
            rows[truth if truth in rows else OTHERS][places[predicted if predicted in places else OTHERS]] += count
    return Confusion(columns, {label: counts for label, counts in rows.items() if any(counts)})
