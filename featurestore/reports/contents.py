"""What every format says: the ranked runs, their settings and the versions that they read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import describe_settings, number, summary
from featurestore.probes.grid import Point
from featurestore.scores.score import Score
from featurestore.store import Store
from featurestore.util.plain_text import printable

SETTING_LETTERS = 80
_WORDS = {"setup", "classifier", "precision", "settings", "run", "table", "feature", "recipe", "versions", "read by"}

Row = dict[str, str]


@dataclass(frozen=True)
class Table:
    """A table of text, with a dictionary for each row."""

    title: str
    caption: str
    rows: list[Row]

    @property
    def headers(self) -> list[str]:
        """The first row's, without those of empty columns."""
        return [header for header in self.rows[0] if any(row.get(header) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        headers = self.headers
        return [[row.get(header, "") for header in headers] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [header not in _WORDS for header in self.headers]


@dataclass(frozen=True)
class Report:
    """All that a format needs."""

    store: Store
    runs: list[Run]  # ranked
    title: str
    published: list[float | None]  # one for each run
    warnings: list[str]
    notes: list[str]

    @property
    def score(self) -> Score:
        """The score that ranks the runs."""
        return self.runs[0].scorer

    @property
    def tables(self) -> list[Table]:
        return [table for table in (self.results, self.settings, self.versions) if table.rows]

    @property
    def results(self) -> Table:
        """The evaluators' own table, numbered, with the baselines last."""
        title = self.score.title
        headers, cells = summary(self.runs)
        rows = [dict(zip(headers, row, strict=True)) for row in cells]
        for index, (run, figure) in enumerate(zip(self.runs, self.published, strict=True)):
            scores = {f"{title} if answered": number(run.answered_scores.get(run.score)), "published": number(figure)}
            rows[index] = _naming(index, run) | _inserted(rows[index], "95% interval", scores)
        caption = f"Ranked by val {title}. The other scores are on the test rows, with 95% intervals."
        if any(run.difference for run in self.runs):
            caption += " Differences are paired with run 1, and p-values have Holm's correction."
        if any(run.n_answered < run.n_test for run in self.runs):
            caption += " A row with no answer counts as a miss."
        if any(run.n_cut for run in self.runs):
            caption += " Truncated rows had more text than the model reads."
        if any(run.n_copies for run in self.runs):
            caption += " Copies are test rows that show just what a train row shows."
        return Table("Results", caption, rows)

    @property
    def settings(self) -> Table:
        rows = [_naming(index, run) | _settings(run) for index, run in enumerate(self.runs)]
        return Table("Winning settings", "Where several settings were tried, val chose among them.", rows)

    @property
    def versions(self) -> Table:
        readers = defaultdict(list)
        for place, run in enumerate(self.runs, 1):
            for feature in run.features or [{}]:
                row = {"table": f"{run.dataset} v{run.dataset_version}", **_feature(feature)}
                readers[tuple(row.items())].append(str(place))
        rows = [dict(row) | {"read by": ", ".join(places)} for row, places in readers.items()]
        return Table("Versions read", "A recipe's fingerprint covers weights, prompt, precision and length.", rows)


def clipped(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def setting(value: object) -> str:
    return clipped(f"{value:g}" if isinstance(value, float) else str(value), SETTING_LETTERS)


def winner(run: Run) -> dict[str, Any]:
    """The candidate that val chose, if the run had any."""
    return next((each for each in run.candidates if each["settings"] == run.settings), {})


def _naming(index: int, run: Run) -> Row:
    return {"#": str(index + 1), "setup": run.setup, "classifier": run.classifier}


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
