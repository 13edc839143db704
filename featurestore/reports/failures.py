"""Where a run fails: its weakest labels, the labels that it confuses, and its slices."""

from collections import Counter
from itertools import product
from typing import NamedTuple

from featurestore.datasets.tasks import as_sets
from featurestore.evaluation.runs.arrays import PREDICTIONS, Predictions
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import decimal_places, describe_interval, number
from featurestore.reports.tables import Mark, Table
from featurestore.scores.metrics import NO_ANSWER

LISTED = 10
MAX_SLICES = 30  # of one column


class LabelCounts(NamedTuple):
    """A label's rows: those that have it, those that were given it, and those with both."""

    label: str
    true: int
    given: int
    hits: int

    @property
    def precision(self) -> float | None:
        return self.hits / self.given if self.given else None

    @property
    def recall(self) -> float | None:
        return self.hits / self.true if self.true else None

    @property
    def f1(self) -> float:
        return 2 * self.hits / (self.true + self.given)


class Failures:
    """A run's counts by label, weakest first, and by pair of a missed label and a wrongly given one."""

    def __init__(self, run: Run) -> None:
        self.multilabel = run.task == "multilabel"
        self.pairs: Counter[tuple[str, str]] = Counter()
        true: Counter[str] = Counter()
        given: Counter[str] = Counter()
        hits: Counter[str] = Counter()
        for (labels, predicted), rows in _outcomes(run).items():
            true.update(dict.fromkeys(labels, rows))
            given.update(dict.fromkeys(predicted - {NO_ANSWER}, rows))
            hits.update(dict.fromkeys(labels & predicted, rows))
            self.pairs.update(dict.fromkeys(product(labels - predicted, predicted - labels), rows))
        self._true = true
        counts = [LabelCounts(label, true[label], given[label], hits[label]) for label in true | given]
        self.labels = sorted(counts, key=lambda each: (each.f1, -each.true, each.label))

    def weakest(self, whose: str = "", most: int = LISTED, plotted: bool = True) -> Table:
        rows = [
            {
                "label": each.label,
                "test rows": f"{each.true:,}",
                "given": f"{each.given:,}",
                "right": f"{each.hits:,}",
                "F1": number(each.f1),
            }
            for each in self.labels[:most]
        ]
        kind = "labels" if self.multilabel else "classes"
        caption = f"The {len(rows):,} of {len(self.labels):,} with the lowest F1{whose}."
        marks = [Mark(each.f1) for each in self.labels[:most]] if plotted else []
        return Table(f"Weakest {kind}", caption, rows, marks, "F1")

    def confused(self, whose: str = "") -> Table:
        commonest = sorted(self.pairs.items(), key=lambda pair: (-pair[1], pair[0]))[:LISTED]
        rows = [
            {
                "true label": label,
                "taken for": given or "(no answer)",
                "rows": f"{count:,}",
                "share": f"{count / self._true[label]:.0%}",
            }
            for (label, given), count in commonest
        ]
        what = (
            "a missed label and one given wrongly to the same row" if self.multilabel else "a label and a wrong answer"
        )
        caption = f"The {len(rows):,} commonest of {len(self.pairs):,} pairs of {what}{whose}."
        return Table("Most confused pairs", f"{caption} The share is of the true label's rows.", rows)


def _outcomes(run: Run) -> dict[tuple[frozenset[str], frozenset[str]], int]:
    """The number of rows, by their true and predicted labels."""
    if run.task == "multilabel":
        rows = Predictions(**run.arrays(PREDICTIONS))
        return Counter(zip(map(frozenset, as_sets(rows.labels)), map(frozenset, as_sets(rows.predicted)), strict=True))
    return {
        (frozenset([label]), frozenset([predicted])): count
        for label, counts in run.confusion.items()
        for predicted, count in counts.items()
    }


def slices(run: Run, whose: str = "") -> list[Table]:
    """A table for each column that the run was scored by, with the worst slice first."""
    score = run.scorer
    places = decimal_places(run)
    tables = []
    for column in dict.fromkeys(each["column"] for each in run.slices):
        found = [each for each in run.slices if each["column"] == column]
        found.sort(key=lambda each: (score.name not in each["scores"], score.merit(each["scores"].get(score.name))))
        rows = []
        marks = []
        for each in found[:MAX_SLICES]:
            value = each["scores"].get(score.name)
            interval = each["interval"]
            rows.append(
                {
                    "slice": each["value"] or "(blank)",
                    "test rows": f"{each['n_test']:,}",
                    score.title: number(value, places) or "undefined",
                    "95% interval": describe_interval(interval, places) if interval else "",
                }
            )
            marks.append(None if value is None else Mark(value, interval))
        which = (
            f"The {len(rows)} worst of {len(found):,} slices" if len(found) > len(rows) else "The worst slice is first"
        )
        caption = f"{which}{whose}. The intervals are not corrected for the number of slices."
        tables.append(Table(f"By {column}", caption, rows, marks, score.title))
    return tables
