"""`fstore models` and `fstore doctor`, and the options of every command that loads a model."""

from collections.abc import Callable
from typing import Any

import click

import featurestore
from featurestore.cli.common import device_option, emit, json_option, table
from featurestore.cli.root import fstore
from featurestore.models.recipe import PRECISIONS


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--precision", type=click.Choice(PRECISIONS), help="[default: as stored, else the model's own]"),
        click.option(
            "--max-tokens", type=int, help="Truncate text beyond this.  [default: the model's, at most 8,192]"
        ),
        click.option("--weights", metavar="DIR", help="Take the model's files from this folder."),
        click.option("--revision", help="Move a hub model to this branch, tag or commit."),
        click.option("--trust-remote-code", is_flag=True, help="Run the code that a checkpoint brings with it."),
        device_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@fstore.command()
@json_option
def models(as_json: bool) -> None:
    """List the presets. Any other hub id or folder works too."""
    presets = list(featurestore.presets().values())
    rows = [(preset.name, preset.source, preset.precision or "auto", preset.about) for preset in presets]
    emit(as_json, presets, lambda: table(["preset", "checkpoint", "precision", "about"], rows))


@fstore.command()
@click.option("--model", help="Check this model's fast path, and time it. A preset, hub id or folder.")
@model_options
@json_option
def doctor(as_json: bool, **options: Any) -> None:
    """Say which devices, precisions and backends work here, and why not."""
    checks = featurestore.doctor(**options)
    rows = [(check.kind, check.name, "yes" if check.works else "no", check.detail) for check in checks]
    emit(as_json, checks, lambda: table(["kind", "name", "works", "detail"], rows))
