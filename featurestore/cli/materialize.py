"""`fstore materialize`."""

from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import dataset_option, emit, first_few, json_option, store_option, table
from featurestore.cli.models import model_options
from featurestore.cli.root import fstore
from featurestore.models.views import POOLINGS

if TYPE_CHECKING:
    from featurestore.engine.materialize import Materialized

LONG = click.Choice(["cut", "windows"])

prompt_option = click.option(
    "--prompt",
    metavar="TEMPLATE",
    help="Such as 'query: {text}' or '{speaker} said: {claim}', or 'chat' for the model's chat format.",
)


def _layer(typed: str) -> int | str:
    try:
        return typed if typed == "all" else int(typed)
    except ValueError:
        raise click.BadParameter(f"{typed!r} is neither a number nor 'all'.") from None


@fstore.command()
@click.option("--model", "models", multiple=True, required=True, help="A preset, hub id or folder. Repeats.")
@click.option("--as", "name", metavar="NAME", help="Store the model under this name.")
@click.option("--split", "splits", multiple=True, help="Repeats.  [default: all]")
@click.option("--input", "inputs", multiple=True, help="NAME, or NAME=COL,COL to define one. Repeats.  [default: all]")
@click.option("--pooling", multiple=True, type=click.Choice(POOLINGS), help="Add a view. Repeats.")
@click.option(
    "--layer",
    "layers",
    multiple=True,
    type=_layer,
    metavar="N",
    help="Add views of layer N, or of all; 0 is the embeddings.",
)
@click.option(
    "--view", "views", multiple=True, help="Only this view, such as mean-l12, so the model can stop early. Repeats."
)
@prompt_option
@click.option(
    "--long", type=LONG, help="Cut a text past the limit, or pool its windows.  [default: as stored, else cut]"
)
@model_options
@click.option(
    "--backend", type=click.Choice(["torch", "onnx", "tensorrt"]), help="[default: the fastest that is ready]"
)
@click.option("--workers", type=int, metavar="N", help="Run N processes: one per GPU, or per share of the cores.")
@click.option("--ray", metavar="ADDRESS", help="Use the running Ray cluster at HOST:PORT, or auto.")
@click.option("--share-credentials", is_flag=True, help="Send your AWS keys to the cluster, unencrypted without TLS.")
@click.option("--dry-run", is_flag=True, help="Count rows, tokens and disk, and change nothing.")
@click.option("--force", is_flag=True, help="Compute again what the store already has.")
@click.option("--rehash", is_flag=True, help="Read every image and weight file again, whatever its dates say.")
@store_option
@dataset_option
@json_option
def materialize(models: tuple[str, ...], store: str, as_json: bool, **options: Any) -> None:
    """Embed a dataset's inputs, computing only what is missing from the store."""
    if len(models) > 1 and (options["name"] or options["weights"]):
        raise featurestore.FstoreError("--as and --weights are about one model. Run one command for each.")
    results = [featurestore.materialize(store, model, **options) for model in models]
    totals = {count: sum(getattr(result, count) for result in results) for count in ("computed", "reused", "skipped")}
    emit(as_json, totals | {"models": results}, lambda: "\n\n".join(map(_report, results)))


def _report(result: "Materialized") -> str:
    rows = [
        (one.feature, one.split, _version(one.version, one.new), first_few(one.views), one.rows, one.skipped, one.cut)
        for one in result.features
    ]
    lines = [table(["feature", "split", "version", "views", "rows", "skipped", "truncated"], rows), _summary(result)]
    if incomplete := next((one for one in result.features if one.skipped and one.version), None):
        lines.append(f"`fstore show {incomplete.feature}` says why rows were skipped.")
    return "\n".join(lines)


def _version(number: int | None, new: bool) -> str:
    return "to make" if number is None else f"v{number}" if new else f"v{number}, unchanged"


def _summary(result: "Materialized") -> str:
    counts = f"{result.computed:,} computed, {result.reused:,} reused, {result.skipped:,} skipped"
    if cost := result.estimate:
        return f"Dry run: {counts}; about {cost.tokens:,} tokens and {cost.disk_bytes / 1e6:,.1f} MB of disk."
    loading = f", of which {result.load_seconds:.1f} s loading the model" if result.load_seconds else ""
    return f"{result.model} ({result.precision}): {counts}, in {result.seconds:.1f} s{loading}."
