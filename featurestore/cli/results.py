"""Printing ranked runs."""

from typing import TYPE_CHECKING

import click

from featurestore.cli.common import emit, table

if TYPE_CHECKING:
    from featurestore.evaluation.runs.ranking import Evaluation

TASK_CHOICE = click.Choice(["classes", "multilabel", "regression"])  # spelt out, since `--help` must not load NumPy

score_option = click.option(
    "--score",
    metavar="NAME",
    help="What val chooses by and what is tested, such as accuracy.  [default: macro_f1 or spearman]",
)
target_option = click.option(
    "--target", metavar="COL", help="Predict this column of the table, in place of its labels."
)
task_option = click.option(
    "--task",
    type=TASK_CHOICE,
    help="How to read the labels.  [default: as found]",
)


def print_evaluation(as_json: bool, evaluation: "Evaluation") -> None:
    emit(as_json, evaluation, lambda: evaluation_text(evaluation))


def evaluation_text(evaluation: "Evaluation") -> str:
    from featurestore.evaluation.runs.summary import describe_settings, names, tables

    named = zip(names(evaluation), evaluation, strict=True)
    saved = [[name, run.id or "not saved", describe_settings(run.settings)] for name, run in named]
    shown = [*tables(evaluation), (["setup", "run", "settings"], saved)]
    return "\n\n".join(table(headers, rows) for headers, rows in shown)
