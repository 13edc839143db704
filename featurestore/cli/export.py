"""`fstore export`."""

import shlex
from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import dataset_option, emit, json_option, store_option, table
from featurestore.cli.models import model_options
from featurestore.cli.root import fstore
from featurestore.models.views import POOLINGS

if TYPE_CHECKING:
    from featurestore.engine.onnx.cache import Export


@fstore.command()
@click.option("--model", required=True, help="An encoder: a preset, hub id or folder.")
@click.option("--plan", metavar="PLAN", help="A TOML file, or a100, h100 or cpu.  [default: the one for this machine]")
@click.option("--provider", type=click.Choice(["cpu", "cuda", "tensorrt"]), help="Override the plan's.")
@click.option("--exporter", type=click.Choice(["transformers", "optimum"]), help="[default: transformers]")
@click.option("--graph", metavar="PATH", help="Adopt a graph that Optimum exported, in place of exporting one.")
@click.option("--tower", type=click.Choice(["text", "image"]), help="Of a model that has both.  [default: each]")
@click.option("--pooling", multiple=True, type=click.Choice(POOLINGS), help="Add a view. Repeats.")
@click.option("--layer", "layers", multiple=True, type=int, help="Add a view of this layer; 0 is the embeddings.")
@click.option("--prompt", metavar="TEMPLATE", help="As for materialize.")
@model_options
@store_option
@dataset_option
@json_option
def export(model: str, store: str, as_json: bool, **options: Any) -> None:
    """Export an encoder to ONNX Runtime or TensorRT, check it against torch, and time it.

    The precision is the plan's, unless --precision is given.
    """
    exports = featurestore.export_model(store, model, **options)
    emit(as_json, exports, lambda: _report(model, exports))


def _report(model: str, exports: "list[Export]") -> str:
    first = exports[0]
    rows = [
        (
            one.tower,
            ", ".join(one.views),
            f"{one.gate['figure']:{'.1e' if one.plan.precision == 'fp32' else '.5f'}}",
            one.gate["own_rows"],
            f"{one.rows_per_second:,.1f}",
            f"{one.torch_rows_per_second:,.1f}",
            f"{one.speedup:.2f}×",
        )
        for one in exports
    ]
    headers = [
        "tower",
        "views",
        first.gate["measure"],
        "your rows",
        "rows/s",
        f"torch {first.torch_precision}",
        "speed",
    ]
    backend = "tensorrt" if first.plan.provider == "tensorrt" else "onnx"
    return (
        f"{table(headers, rows)}\nPassed the gate in {first.plan.precision}, with {first.hardware}. To use it:\n"
        f"fstore materialize --model {shlex.quote(model)} --backend {backend} --precision {first.plan.precision}"
    )
