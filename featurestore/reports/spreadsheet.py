"""The ranked runs as CSV: one row for each run, one number in each cell, nothing rounded."""

import csv
import io
from typing import Any

from featurestore.errors import warn
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import describe_settings
from featurestore.reports.contents import Report
from featurestore.scores.catalog import scores_for
from featurestore.util.plain_text import never_a_formula


def to_csv(report: Report) -> str:
    for warning in report.warnings:  # the file has no place for them
        warn(warning)
    labels = sorted({label for run in report.runs for label in run.f1})
    rows = [
        {"rank": place} | _row(run, labels, figure)
        for place, (run, figure) in enumerate(zip(report.runs, report.published, strict=True), 1)
    ]
    headers = list(dict.fromkeys(header for row in rows for header in row))
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(headers)
    writer.writerows([never_a_formula(row.get(header)) for header in headers] for row in rows)
    return file.getvalue()


def _row(run: Run, labels: list[str], published: float | None) -> dict[str, Any]:
    name = run.score
    gap = run.difference
    seeds = run.seeds or {}
    return {
        "setup": run.setup,
        "classifier": run.classifier,
        "precision": run.precision,
        "n_train": run.n_train,
        "n_test": run.n_test,
        "response_rate": run.n_answered / run.n_test,
        f"val_{name}": run.val_score,
        name: run.test_score,
        f"{name}_low": run.interval[0],
        f"{name}_high": run.interval[1],
        f"answered_{name}": run.answered_scores.get(name),
        f"published_{name}": published,
        f"majority_{name}": run.baseline.get(name),
        f"shuffled_{name}": run.control and run.control.get(name),
        **{other: run.scores.get(other) for other in scores_for(run.target) if other != name},
        **{f"f1_{label}": run.f1.get(label) for label in labels},
        "n_paired": gap and gap.n_paired,
        "difference": gap and gap.value,
        "difference_low": gap and gap.interval[0],
        "difference_high": gap and gap.interval[1],
        "p_value": gap and gap.p_value,
        "seeds_mean": seeds.get("mean"),
        "seeds_std": seeds.get("std"),
        "settings": describe_settings(run.settings),
        "run": run.id,
        "dataset": run.dataset,
        "dataset_version": run.dataset_version,
        "versions": " ".join(run.versions),
        f"guessing_{name}": run.guessing.get(name),
        f"shared_val_{name}": run.shared_val_score,
        "n_groups": run.n_groups,
        "n_cut": run.n_cut,
        "n_copies": run.n_copies,
        f"{name}_without_copies": run.without_copies and run.without_copies.get(name),
        "task": run.task,
        "target": run.target_column,
        "shots": run.shots,
        "cv": run.options.get("cv"),
        "where": " ".join(run.options.get("where") or ()),
        **_slices(run),
    }


def _slices(run: Run) -> dict[str, float | None]:
    cells = {}
    for each in run.slices:
        which = f"[{each['column']}={each['value']}]"
        low, high = each["interval"] or (None, None)
        cells[f"n_test{which}"] = each["n_test"]
        cells[f"{run.score}{which}"] = each["scores"].get(run.score)
        cells[f"{run.score}_low{which}"] = low
        cells[f"{run.score}_high{which}"] = high
    return cells
