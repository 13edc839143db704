"""What every format says: the ranked runs, their settings and the versions that they read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from featurestore.evaluation.runs.ranking import filters_of
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import (
    MAX_CLASS_COLUMNS,
    baselines,
    decimal_places,
    describe_settings,
    number,
    summary,
)
from featurestore.probes.grid import Point
from featurestore.reports.failures import Failures, slices
from featurestore.reports.tables import Row, Table, naming, setting
from featurestore.scores.catalog import scores_for
from featurestore.scores.score import Score
from featurestore.store import Store

if TYPE_CHECKING:
    from featurestore.auditing.suspects import Suspect

MAX_SUSPECTS = 30
SLICED_RUNS = 3  # whose slices a format of tables shows


@dataclass(frozen=True)
class Report:
    """All that a format needs."""

    store: Store
    runs: list[Run]  # ranked
    title: str
    published: list[float | None]  # one for each run
    warnings: list[str]
    notes: list[str]
    suspects: Sequence["Suspect"] | None = None  # if they were looked for
    rows: bool = True  # whether it may show single rows

    @property
    def score(self) -> Score:
        """The score that ranks the runs."""
        return self.runs[0].scorer

    @property
    def reference(self) -> str:
        """What the runs are tested against."""
        mixed = len({run.shots for run in self.runs}) > 1
        if len(set(map(filters_of, self.runs))) > 1:
            return f"the first run with the same filters{' and as many shots' if mixed else ''}"
        return "the first run of as many shots" if mixed else "run 1"

    @property
    def tables(self) -> list[Table]:
        """For a format that has nothing but tables."""
        tables = [self.results, self.scores]
        if len(self.runs[0].f1) > MAX_CLASS_COLUMNS:
            failures = Failures(self.runs[0])
            tables += [failures.weakest(" in run 1"), failures.confused(" in run 1")]
        sliced = (slices(run, f", in run {place}") for place, run in enumerate(self.runs, 1))
        for each in list(filter(None, sliced))[:SLICED_RUNS]:
            tables += each
        return [table for table in (*tables, self.suspected, self.settings, self.versions) if table.rows]

    @property
    def results(self) -> Table:
        """The evaluators' own table, numbered, with the baselines last."""
        title = self.score.title
        headers, cells = summary(self.runs)
        rows = [dict(zip(headers, row, strict=True)) for row in cells]
        for index, (run, figure) in enumerate(zip(self.runs, self.published, strict=True)):
            scores = {
                f"{title} if answered": number(run.answered_scores.get(run.score)),
                "published": number(figure, decimal_places(run)),
            }
            rows[index] = _inserted(rows[index], "95% interval", scores)
            rows[index] = _renamed(rows[index], index + 1, run)
        caption = f"Ranked by val {title}. The other scores are on the test rows, with 95% intervals."
        if not self.score.higher_is_better:
            caption += " Lower is better."
        if any(run.difference for run in self.runs):
            caption += f" Differences are paired with {self.reference}, and p-values have Holm's correction."
        if any(run.draws for run in self.runs):
            caption += " A few-shot score is the mean over draws, and all that is said of rows is of the first draw."
        if any(run.n_answered < run.n_test for run in self.runs):
            caption += " A row with no answer counts as a miss."
        if any(run.n_cut for run in self.runs):
            caption += " Truncated rows had more text than the model reads."
        if any(run.n_copies for run in self.runs):
            caption += " Copies are test rows that show just what a train row shows."
        return Table("Results", caption, rows)

    @property
    def scores(self) -> Table:
        """Every score of the task."""
        scores = scores_for(self.runs[0].target).values()

        def cells(values: dict[str, Any]) -> Row:
            return {
                score.title: number(values.get(score.name), decimal_places(self.runs[0], score.name))
                for score in scores
            }

        rows = [naming(place, run) | cells(run.scores) for place, run in enumerate(self.runs, 1)]
        rows += [{"setup": name} | cells(values) for name, values in baselines(self.runs[0]).items()]
        lower = " and ".join(score.title for score in scores if not score.higher_is_better)
        return Table("All scores", f"On the test rows. Lower is better for {lower}.", rows)

    @property
    def suspected(self) -> Table:
        """The rows whose labels are likeliest to be wrong."""
        doubted = [each for each in self.suspects or () if each.suggested != each.label]
        rows = [
            {"id": each.id, "split": each.split, "label": _said(each.label), "suggested": _said(each.suggested)}
            for each in doubted[:MAX_SUSPECTS]
        ]
        caption = "A classifier that had not seen the row agrees with every label."
        if rows:
            caption = (
                f"The {len(rows):,} likeliest mistakes, of {len(doubted):,} rows for which a classifier that had not "
                "seen the row suggests another label. The suggestion may itself be wrong."
            )
        return Table("Suspected label mistakes", caption, rows)

    @property
    def settings(self) -> Table:
        rows = [naming(place, run) | _settings(run) for place, run in enumerate(self.runs, 1)]
        caption = "Where several settings were tried, val chose among them."
        if any(row["best epoch"] for row in rows):
            caption += " The best epoch is the one with the lowest val loss, whose weights were kept."
        return Table("Winning settings", caption, rows)

    @property
    def versions(self) -> Table:
        readers = defaultdict(list)
        for place, run in enumerate(self.runs, 1):
            for feature in run.features or [{}]:
                row = {"table": f"{run.dataset} v{run.dataset_version}", **_feature(feature)}
                readers[tuple(row.items())].append(str(place))
        rows = [dict(row) | {"read by": ", ".join(places)} for row, places in readers.items()]
        return Table("Versions read", "A recipe's fingerprint covers weights, prompt, precision and length.", rows)


def _said(label: str | list[str] | float | None) -> str:
    if label is None or isinstance(label, list):
        return ", ".join(label or ()) or "no label"
    return label if isinstance(label, str) else f"{label:.4g}"


def winner(run: Run) -> dict[str, Any]:
    """The candidate that val chose, if the run had any."""
    return next((each for each in run.candidates if each["settings"] == run.settings), {})


def _renamed(row: Row, place: int, run: Run) -> Row:
    """A row that starts with the report's names for its run."""
    names = naming(place, run)
    return names | {header: cell for header, cell in row.items() if header not in (*names, "shots")}


def _inserted(row: Row, after: str, more: Row) -> Row:
    cells = list(row.items())
    place = list(row).index(after) + 1
    return dict([*cells[:place], *more.items(), *cells[place:]])


def _settings(run: Run) -> Row:
    named: Sequence[str] = Point._fields
    others = {name: setting(value) for name, value in run.settings.items() if name not in named}
    words = [describe_settings(others)]
    if run.options.get("standardize"):
        words.append("standardized")
    return {
        **{name.replace("_", " "): setting(run.settings.get(name, "")) for name in named},
        "best epoch": setting(winner(run).get("best_epoch", "")),
        "tried": f"{len(run.candidates):,}" if run.candidates else "",
        "settings": " ".join(words).strip(),
        "seed": setting(run.options.get("seed", "")),
        "run": run.id or "not saved",
    }


def _feature(feature: dict[str, Any]) -> Row:
    if not feature:
        return {"feature": "no stored vectors", **dict.fromkeys(["versions", "width", "precision", "recipe"], "")}
    return {
        "feature": "{model}:{input}:{view}".format_map(feature),
        "versions": ", ".join(f"{split} v{version}" for split, version in feature["versions"].items()),
        "width": str(feature["width"]),
        "precision": str(feature["precision"]),
        "recipe": feature["fingerprint"] or "",
    }
