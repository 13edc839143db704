"""`fstore package` and `fstore serve`."""

import shlex
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import featurestore
from featurestore.cli.common import emit, json_option, store_option, table
from featurestore.cli.predict import trust_option, weights_option
from featurestore.cli.root import fstore

if TYPE_CHECKING:
    from featurestore.serving.packages.package import Packaged

cpu_first_option = click.option(
    "--device", metavar="DEVICE", help="cpu, mps, cuda or cuda:N.  [default: cpu for graphs, else the best here]"
)


@fstore.command()
@click.argument("run")
@click.option("--out", required=True, metavar="DIR", help="The folder to make. An older package there is replaced.")
@click.option("--precision", type=click.Choice(["fp32", "int8"]), help="Of the graphs. int8 is scored on val first.")
@click.option("--copy-weights", is_flag=True, help="Copy a hub model that can't be a graph, rather than name it.")
@weights_option
@trust_option
@cpu_first_option
@store_option
@json_option
def package(store: str, as_json: bool, **options: Any) -> None:
    """Write a RUN's classifier and encoders into one folder, which needs no store.

    The package is kept only if it gives the run's own answers on the test rows.
    """
    made = featurestore.package(store, **options)
    emit(as_json, made, lambda: _report(made, options["out"]))


def _report(made: "Packaged", out: str) -> str:
    from featurestore.serving.packages.card import agreement

    rows = []
    for split, replay in made.replays.items():
        heading, nearness = agreement(made.task, replay["same_answers"], replay["gap"])
        counts = [f"{replay['rows']:,}", nearness]
        scores = [f"{replay[name]:.3f}" for name in ("run_score", "package_score")]
        rows.append([f"{split}, learnt too" if replay["learnt"] else split, *counts, *scores])
    lines = [f"{name}: {how}" for name, how in made.encoders.items()]
    lines.append(table(["replayed", "rows", heading, f"run's {made.score}", "package's"], rows))
    lines += made.traces
    lines.append(f"Wrote {out} ({made.bytes / 1e6:,.1f} MB), version {made.version}. To serve it:")
    return "\n".join([*lines, f"fstore serve {shlex.quote(out)}"])


@fstore.command()
@click.argument("packages", nargs=-1, metavar="[PACKAGE]...")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs a token.")
@click.option("--port", default=8000, show_default=True, help="0 takes any free one.")
@click.option("--token", help="The bearer token that clients must send.  [default: $FSTORE_TOKEN]")
@click.option("--model", multiple=True, help="Load only this one of the store's models. Repeats.")
@trust_option
@cpu_first_option
@store_option
@click.pass_context
def serve(context: click.Context, packages: tuple[str, ...], store: str, **options: Any) -> None:
    """Serve packages and a store over HTTP: predictions, embeddings, vectors and search.

    A PACKAGE is a folder, or a run's id. Beside folders alone, a store is served only if --store names it.
    """
    from featurestore.serving.server.serve import needs_store

    is_named = context.get_parameter_source("store") is ParameterSource.COMMANDLINE
    featurestore.serve(*packages, store=store if is_named or needs_store(packages) else None, **options)
