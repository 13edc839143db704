"""`fstore report`."""

from typing import Any

import click

import featurestore
from featurestore.cli.common import dataset_option, emit, json_option, store_option
from featurestore.cli.results import TASK_CHOICE
from featurestore.cli.root import fstore


@fstore.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option(
    "--out", default="report.html", show_default=True, metavar="FILE", help="Ending in .html, .md, .tex or .csv."
)
@click.option("--score", metavar="NAME", help="The score to rank and test by.  [default: the runs' own]")
@click.option("--title", metavar="TEXT", help="[default: Results on DATASET]")
@click.option("--note", "notes", multiple=True, metavar="TEXT", help="A line to stand under the ranked table.")
@click.option(
    "--rows/--no-rows", default=True, help="Whether the page holds rows' ids, text and pictures.  [default: rows]"
)
@click.option("--labels", is_flag=True, help="Also show the likeliest label mistakes, as `audit --labels` finds them.")
@click.option("--target", metavar="COL", help="Take the newest runs that predict this column.  [default: the label]")
@click.option("--task", type=TASK_CHOICE, help="Take the newest runs of this task.")
@dataset_option
@store_option
@json_option
def report(runs: tuple[str, ...], store: str, as_json: bool, **options: Any) -> None:
    """Write saved runs as one web page, or as Markdown, LaTeX or CSV tables.

    With no RUN, it takes the dataset's newest run of each setup and classifier.
    """
    out = featurestore.report(store, *runs, **options)
    emit(as_json, {"out": out}, lambda: f"Wrote {out}.")
