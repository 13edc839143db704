"""The report as one HTML file, which asks the network for nothing."""

import base64
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from featurestore.errors import for_reader
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import number
from featurestore.reports.contents import Report
from featurestore.reports.failures import Failures, slices
from featurestore.reports.lead import is_bold, lead
from featurestore.reports.page import charts
from featurestore.reports.page.examples import examples
from featurestore.reports.page.heat_map import heat_map
from featurestore.reports.page.plots import STYLES
from featurestore.reports.tables import clipped, method
from featurestore.scores.paired_test import SIGNIFICANT
from featurestore.version import __version__

log = logging.getLogger(__name__)

RECORD_LETTERS = 4000
SCRIPTS = ("rows.js", "map.js", "page.js")


def to_html(report: Report) -> str:
    data, data_notes = examples(report)
    _say_what_it_holds(data)
    runs = report.runs
    script = "\n".join(map(_read, SCRIPTS))
    confusions = _figures(runs, charts.confusion)
    in_matrix = {place for place, _, _ in confusions}
    failures = _figures(runs, lambda run: Failures(run) if run.f1 else None)
    return (
        _templates()
        .get_template("page.html")
        .render(
            report=report,
            runs=list(enumerate(runs, 1)),
            lead=lead(runs),
            axis=charts.score_axis(report),
            significant=SIGNIFICANT,
            few_shot=charts.few_shot_curve(runs),
            layers=charts.layer_curves(runs),
            confusions=confusions,
            failures=[each for each in failures if each[0] not in in_matrix],
            errors=_figures(runs, charts.regression_plots) if runs[0].task == "regression" else [],
            slices=_figures(runs, slices),
            curves=_figures(runs, charts.learning_curves),
            grids=_figures(runs, heat_map),
            data=data,
            data_notes=data_notes,
            style=_read("page.css"),
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            version=__version__,
        )
    )


def _say_what_it_holds(data: dict[str, Any]) -> None:
    """So that nobody shares private rows unawares."""
    if "ids" not in data:
        return
    held = "ids, text and pictures" if data["pictures"] else "ids and text"
    rows = len(data["ids"]) + len(data["suspects"])
    log.info(for_reader(f"The page holds the {held} of {rows:,} rows. To share it without them, add --no-rows."))


def _figures(runs: Sequence[Run], make: Callable[[Run], Any]) -> list[tuple[int, Run, Any]]:
    """The place, the run and the figure, for each run that has one."""
    made = ((place, run, make(run)) for place, run in enumerate(runs, 1))
    return [(place, run, figure) for place, run, figure in made if figure]


def _read(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text("utf-8")


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(number=number, thousands="{:,}".format, record=_record, method=method)
    templates.tests.update(by_class=lambda header: header.startswith("F1 "), bold=is_bold)
    templates.globals.update(
        styles=STYLES, marks_axis=charts.marks_axis, precision_and_recall=charts.precision_and_recall
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return templates


def _record(run: Run, rows: bool) -> str:
    """What the tables have no column for. A run's details may quote rows."""
    names = ["created", "protocol", "versions", "settings", "options"]
    if rows:
        names.append("details")
    facts = {name: getattr(run, name) for name in names}
    lines = (f"{name}: {json.dumps(fact, ensure_ascii=False)}" for name, fact in facts.items() if fact)
    return "\n".join(clipped(line, RECORD_LETTERS) for line in lines)
