"""`fstore auto` and `fstore layers`."""

from typing import Any

import click

import featurestore
from featurestore.cli.common import dataset_option, device_option, emit, json_option, store_option
from featurestore.cli.experiments import precision_option
from featurestore.cli.predict import trust_option
from featurestore.cli.results import score_option, target_option, task_option
from featurestore.cli.root import fstore
from featurestore.models.views import POOLINGS

seed_option = click.option("--seed", default=0, show_default=True, help="For samples and held-out rows.")


@fstore.command()
@click.argument("models", nargs=-1)
@click.option("--feature", "features", multiple=True, metavar="FEATURE", help="Use only this stored feature. Repeats.")
@click.option("--column", "columns", multiple=True, metavar="COL", help="Use only this text or image column. Repeats.")
@click.option("--budget", metavar="TIME", help="About the most time to take: 90 (seconds), 10m, 2h.  [default: none]")
@precision_option
@score_option
@target_option
@task_option
@seed_option
@trust_option
@device_option
@dataset_option
@store_option
@json_option
def auto(store: str, models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find the best classifier that the vectors allow.

    With no MODELS it uses every stored view. With some, it tries their layers, poolings, joint inputs and a task
    prompt on a sample, and embeds only the best in full. It combines learners of single views, of pairs and of the
    texts' words without seeing a test label, scores test once, and saves the answer as a run.
    """
    found = featurestore.auto(store, *models, **options)
    emit(as_json, found, lambda: str(found))


@fstore.command()
@click.argument("model")
@click.option("--input", "inputs", multiple=True, metavar="NAME", help="Repeats, to join.  [default: each column]")
@click.option("--pooling", multiple=True, type=click.Choice(POOLINGS), help="Only this pooling. Repeats.")
@click.option(
    "--classifier",
    type=click.Choice(["logistic", "ridge"]),
    help="ridge is much faster.  [default: logistic, or ridge for numbers]",
)
@precision_option
@score_option
@target_option
@task_option
@seed_option
@trust_option
@device_option
@dataset_option
@store_option
@json_option
def layers(store: str, model: str, as_json: bool, **options: Any) -> None:
    """Score every layer and pooling of a MODEL.

    It materializes the views that are missing and saves a run for each. `fstore report` then plots them.
    """
    found = featurestore.layers(store, model, **options)
    emit(as_json, found, lambda: str(found))
