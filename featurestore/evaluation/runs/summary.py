"""The cells of the tables of ranked runs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from featurestore.datasets.tasks import as_sets
from featurestore.evaluation.runs.run import Run
from featurestore.scores.catalog import scores_for

PLACES = 3
MAX_CLASS_COLUMNS = 8
MAX_SLICES = 12
MAX_SLICED_RUNS = 4
SLICE_WIDTH = 50
WORST = 5  # classes or pairs that are named, where the classes are too many for columns

Table = tuple[list[str], list[list[str]]]  # headers and rows


def tables(runs: Sequence[Run]) -> list[Table]:
    """All that a reader is shown of some ranked runs."""
    if not runs:
        return []
    found = [summary(runs), all_scores(runs), *by_slice(runs)]
    if len(_labels(runs)) > MAX_CLASS_COLUMNS:
        found += [weakest(runs[0]), most_confused(runs[0])]
    return [(headers, rows) for headers, rows in found if rows]


def summary(runs: Sequence[Run]) -> Table:
    """Headers and rows, the baselines last. A column with nothing in it is left out."""
    if not runs:
        return [], []
    labels = _labels(runs)
    labels = labels if len(labels) <= MAX_CLASS_COLUMNS else []
    mixed = len({run.classifier for run in runs}) > 1
    rows = [_row(run, labels, mixed) for run in runs]
    title = runs[0].scorer.title
    for name, baseline in (cosines(runs) | baselines(runs[0])).items():
        score = number(baseline.get(runs[0].score), decimal_places(runs[0]))
        rows.append({"setup": name, title: score, **_f1_cells(baseline.get("f1", {}), labels)})
    headers = [header for header in rows[0] if any(row.get(header) for row in rows)]
    return headers, [[row.get(header, "") for header in headers] for row in rows]


def baselines(run: Run) -> dict[str, dict[str, Any]]:
    """The scores of answering without seeing the row, by the name of their line in a table."""
    label = run.baseline["label"]
    if run.task == "regression":
        return {f"mean ({float(label):.4g})": run.baseline}
    if run.task == "multilabel":
        return {f"majority ({', '.join(as_sets([label])[0]) or 'no label'})": run.baseline, "guessing": run.guessing}
    return {f"majority ({label})": run.baseline, "guessing": run.guessing}


def cosines(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    """The correlations of the pairs' untrained cosines, by the name of their line, if the main score is one."""
    found = (run.baseline.get("cosine", {}) for run in runs)
    return {f"untrained cosine ({each['pair']})": each for each in found if runs[0].score in each}


def by_slice(runs: Sequence[Run]) -> list[Table]:
    """A table for each column that runs were sliced by, with the slices on which the first run is weakest."""
    columns: dict[str, dict[str, dict[str, dict[str, Any]]]] = {}  # by column, value and run
    for name, run in zip(names(runs), runs, strict=True):
        for record in run.slices:
            columns.setdefault(record["column"], {}).setdefault(record["value"], {})[name] = record
    found = []
    for column, slices in columns.items():
        shown = list(dict.fromkeys(name for by_run in slices.values() for name in by_run))[:MAX_SLICED_RUNS]
        rows = []
        for value, by_run in list(slices.items())[:MAX_SLICES]:
            size = next(iter(by_run.values()))["n_test"]
            scores = (_slice_cell(by_run.get(name), runs[0].score, decimal_places(runs[0])) for name in shown)
            rows.append([_short(value) or "(blank)", f"{size:,}", *scores])
        if len(slices) > MAX_SLICES:
            rows.append([f"{len(slices) - MAX_SLICES:,} more in each run's slices", *[""] * (len(shown) + 1)])
        found.append(([f"{runs[0].scorer.title} by {column}", "rows", *shown], rows))
    return found


def _short(value: str) -> str:
    return value if len(value) <= SLICE_WIDTH else f"{value[: SLICE_WIDTH - 1]}…"


def _slice_cell(record: dict[str, Any] | None, score: str, places: int) -> str:
    if not record:
        return ""
    bounds = record["interval"]
    return (
        f"{number(record['scores'].get(score), places)} {describe_interval(bounds, places) if bounds else ''}".strip()
    )


def all_scores(runs: Sequence[Run]) -> Table:
    """Every score of the task, on test."""
    scores = [score for name, score in scores_for(runs[0].target).items() if any(name in run.scores for run in runs)]
    rows = [
        [name, *(number(run.scores.get(score.name), decimal_places(run, score.name)) for score in scores)]
        for name, run in zip(names(runs), runs, strict=True)
    ]
    scored = "cross-validated" if runs[0].protocol == "cross-validation" else "on test"
    return [scored, *(score.title for score in scores)], rows


def names(runs: Sequence[Run]) -> list[str]:
    """What tells each run from the others."""
    mixed = len({run.classifier for run in runs}) > 1
    found = []
    for run in runs:
        name = f"{run.setup} ({run.classifier})" if mixed else run.setup
        found.append(f"{name}, {run.shots:,}-shot" if run.shots else name)
    return found


def weakest(run: Run) -> Table:
    """The labels with the lowest F1. Among equals, those with more rows come first."""
    labels = sorted(run.f1, key=lambda label: (run.f1[label], -run.support.get(label, 0)))[:WORST]
    rows = [[label, number(run.f1[label]), f"{run.support.get(label, 0):,}"] for label in labels]
    return [f"weakest of {len(run.f1):,} labels in {run.setup}", "F1", "rows"], rows


def most_confused(run: Run) -> Table:
    """The commonest mistakes."""
    counts = Counter(
        {(true, given): rows for true, row in run.confusion.items() for given, rows in row.items() if given != true}
    )
    rows = [
        [true, given or "(no answer)", f"{count:,} of {run.support[true]:,}"]
        for (true, given), count in counts.most_common(WORST)
    ]
    return ["most confused", "taken for", "rows"], rows


def describe_rows(run: Run) -> str:
    """The test rows, and their groups if any rows are linked."""
    rows = f"{run.n_test:,} row{'' if run.n_test == 1 else 's'}"
    if run.n_groups in (None, run.n_test):
        return rows
    return f"{rows} in {run.n_groups:,} group{'' if run.n_groups == 1 else 's'}"


def describe_interval(bounds: Sequence[float], places: int = PLACES) -> str:
    return f"[{number(bounds[0], places)}, {number(bounds[1], places)}]"


def describe_settings(settings: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings.items()
    )


def _row(run: Run, labels: Sequence[str], mixed: bool) -> dict[str, str]:
    gap = run.difference
    seeds = run.seeds
    places = decimal_places(run)
    return {
        "setup": run.setup,
        "classifier": run.classifier if mixed else "",
        "shots": f"{run.shots:,}" if run.shots else "",
        "precision": run.precision or "",
        "train/test": "/".join("-" if rows is None else f"{rows:,}" for rows in (run.n_train, run.n_test)),
        "answered": f"{run.n_answered / run.n_test:.1%}" if run.n_answered < run.n_test else "",
        "val": number(run.val_score if run.shared_val_score is None else run.shared_val_score, places),
        run.scorer.title: number(run.test_score, places),
        "95% interval": describe_interval(run.interval, places),
        "scored on": "" if run.n_groups in (None, run.n_test) else describe_rows(run),
        "truncated": f"{run.n_cut:,} of {run.n_test:,}" if run.n_cut else "",
        "without copies": _without_copies(run),
        **_f1_cells(run.f1, labels),
        "vs best on val": "{:+.{n}f} [{:+.{n}f}, {:+.{n}f}]".format(gap.value, *gap.interval, n=places) if gap else "",
        "p": _p_value(gap.p_value) if gap else "",
        "over seeds": f"{number(seeds['mean'], places)} ± {number(seeds['std'], places)}" if seeds else "",
        "over draws": f"± {number(run.draws['std'], places)} in {run.draws['draws']:,}" if run.draws else "",
        "shuffled": number(run.control.get(run.score), places) if run.control else "",
    }


def _without_copies(run: Run) -> str:
    if not run.without_copies:
        return "no rows" if run.n_copies else ""
    if run.score not in run.without_copies:
        return ""
    score = number(run.without_copies[run.score], decimal_places(run))
    if bounds := run.without_copies["interval"]:
        score += f" {describe_interval(bounds, decimal_places(run))}"
    return f"{score} on {run.n_test - run.n_copies:,}"


def _p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else number(value)


def _labels(runs: Sequence[Run]) -> list[str]:
    return sorted({label for run in runs for label in run.f1})


def _f1_cells(f1: dict[str, float], labels: Sequence[str]) -> dict[str, str]:
    return {f"F1 {label}": number(f1.get(label)) for label in labels}


def number(value: float | None, places: int = PLACES) -> str:
    return "" if value is None else f"{value:.{places}f}"


def decimal_places(run: Run, score: str | None = None) -> int:
    """For one of a run's scores, by default the main one. RMSE is in the table's units, which may be tiny."""
    error = run.scores.get("rmse") if (score or run.score) == "rmse" else None
    return max(PLACES, PLACES - 1 - math.floor(math.log10(error))) if error else PLACES
