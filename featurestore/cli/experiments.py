"""`fstore compare` and `fstore run`."""

from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, emit, json_option, store_option, table
from featurestore.cli.materialize import LONG, prompt_option
from featurestore.cli.predict import trust_option
from featurestore.cli.questions import question_options
from featurestore.cli.results import print_evaluation, score_option, target_option, task_option
from featurestore.cli.root import fstore
from featurestore.models.recipe import PRECISIONS

if TYPE_CHECKING:
    from featurestore.workflows.experiments.run import Experiment

precision_option = click.option("--precision", type=click.Choice(PRECISIONS), help="One precision for all models.")


@fstore.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--column", "columns", multiple=True, help="Use only this text or image column. Repeats.")
@prompt_option
@click.option("--long", type=LONG, help="Cut a text past the limit, or pool its windows.  [default: try both]")
@precision_option
@score_option
@target_option
@task_option
@question_options
@click.option("--control", is_flag=True, help="Also run on shuffled labels, to check that the score is earned.")
@click.option("--seed", default=0, show_default=True, help="For held-out rows and shuffles.")
@trust_option
@device_option
@dataset_option
@store_option
@json_option
def compare(store: str, models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find which of some MODELS is best for your data.

    Each is a preset, hub id or folder. Its native embeddings of the text, the images and both are materialized,
    scored with logistic regression (ridge for numbers), and ranked on val.
    """
    print_evaluation(as_json, featurestore.compare(store, *models, **options))


@fstore.command()
@click.argument("file")
@click.option("--out", metavar="FILE", help="The report: .html, .md, .tex or .csv.  [default: NAME-DATASET.html]")
@precision_option
@click.option("--input", "inputs", multiple=True, metavar="NAME=COL,COL", help="Define an input that it uses. Repeats.")
@trust_option
@device_option
@dataset_option
@store_option
@json_option
def run(store: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Carry out an experiment file: materialize, evaluate and report.

    FILE is TOML, or a shipped one: small-trio, table1 to table5, or table7. A rerun does only what has changed.
    """
    parsed = (text.partition("=") for text in inputs)
    defined = {name.strip(): [column for column in columns.split(",") if column] for name, _, columns in parsed}
    result = featurestore.run(store, inputs=defined, **options)
    emit(as_json, result, lambda: _outcome(result))


def _outcome(result: "Experiment") -> str:
    from featurestore.evaluation.runs.summary import summary

    headers, rows = summary(result.evaluation)
    ids = [each.id or "" for each in result.evaluation]
    ids += [""] * (len(rows) - len(ids))  # for the baselines
    if result.published:
        place = headers.index(result.evaluation[0].scorer.title) + 1
        headers.insert(place, "published")
        for row, run_id in zip(rows, ids, strict=True):
            row.insert(place, f"{result.published[run_id]:.3f}" if run_id in result.published else "")
    scores = table([*headers, "run"], ([*row, run_id] for row, run_id in zip(rows, ids, strict=True)))
    notes = "\n".join(f"- {note}" for note in result.notes)
    return "\n\n".join(filter(None, [result.title, scores, notes, f"Wrote {result.report}."]))
