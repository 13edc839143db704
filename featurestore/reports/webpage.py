"""The report as one HTML file, which asks the network for nothing."""

import base64
import hashlib
import json
from importlib.resources import files

import jinja2

from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.summary import number
from featurestore.reports import charts
from featurestore.reports.contents import Report, clipped
from featurestore.reports.examples import examples
from featurestore.reports.heat_map import heat_map
from featurestore.version import __version__

RECORD_LETTERS = 4000
SIGNIFICANT = 0.05


def to_html(report: Report) -> str:
    data, data_notes = examples(report.store, report.runs)
    style, script = (files(__package__).joinpath("page", name).read_text("utf-8") for name in ("page.css", "page.js"))
    numbered = list(enumerate(report.runs, 1))
    curves = [(place, run, charts.learning_curves(run)) for place, run in numbered]
    grids = [(place, run, heat_map(run)) for place, run in numbered]
    return (
        _templates()
        .get_template("page.html")
        .render(
            report=report,
            runs=numbered,
            axis=charts.score_axis(report),
            significant=SIGNIFICANT,
            confusions=[(place, run, charts.confusion(run)) for place, run in numbered],
            curves=[(place, run, panels) for place, run, panels in curves if panels],
            grids=[(place, run, grid) for place, run, grid in grids if grid],
            data=data,
            data_notes=data_notes,
            style=style,
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            version=__version__,
        )
    )


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(number=number, thousands="{:,}".format, record=_record)
    templates.tests["by_class"] = lambda header: header.startswith("F1 ")
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return templates


def _record(run: Run) -> str:
    """What the tables have no column for."""
    facts = {name: getattr(run, name) for name in ("created", "protocol", "versions", "settings", "options", "details")}
    lines = (f"{name}: {json.dumps(fact, ensure_ascii=False)}" for name, fact in facts.items() if fact)
    return "\n".join(clipped(line, RECORD_LETTERS) for line in lines)
