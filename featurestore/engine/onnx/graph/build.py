"""The one pipeline that every exporter feeds: an encoder's graph is fused or quantized, pooled and saved."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from PIL import Image

from featurestore.engine.onnx.graph.adopt import adopt
from featurestore.engine.onnx.graph.optimum_env import export_with_optimum
from featurestore.engine.onnx.graph.pooling import append_pooling
from featurestore.engine.onnx.graph.quantize import quantize
from featurestore.engine.onnx.graph.tracing import hushed, trace
from featurestore.engine.onnx.plans import Plan
from featurestore.engine.onnx.runtime.options import GRAPH
from featurestore.errors import FstoreError, ModelError, reason_of
from featurestore.models.sentence import SentenceHead
from featurestore.models.views import View

Shape = Sequence[int | None]  # of one row; None is a length that varies


@dataclass(frozen=True)
class ExportSpec:
    """What to export of a model, and with what: an exporter's name, or the file of a graph to adopt."""

    tower: str
    views: list[str]
    source: str | Path = "transformers"


def row_shape(model: Any, tower: str) -> Shape:
    if tower == "text":
        return [len(model.prompts([["a"]])[0].ids) if getattr(model, "fixed_length", False) else None]
    wide, tall = (model.picture(Image.new("RGB", size)).pixels for size in ((640, 200), (200, 640)))
    if set(wide) != {"pixel_values"} or wide["pixel_values"].shape != tall["pixel_values"].shape:
        raise ModelError(f"{model.checkpoint.source} keeps each image's own shape, and an export has one. Use torch.")
    return wide["pixel_values"].shape[1:]


def write_graph(model: Any, spec: ExportSpec, plan: Plan, width: int, folder: Path) -> Path:
    """`model` is unloaded, and in the type that the graph computes in."""
    views = [View.parse(view) for view in spec.views]
    is_text = spec.tower == "text"
    with explained(f"Can't export {spec.source if isinstance(spec.source, Path) else model.checkpoint.source}"):
        graph = _encoder(model, spec, plan, folder)
        if plan.fuses and not any(node.domain for node in graph.graph):
            _fuse(graph, plan.provider)
        if plan.precision == "int8":
            quantize(graph)
        head = None
        if "sentence" in spec.views:
            head = SentenceHead.of(model.checkpoint, model.tokenizer, model.recipe.template, torch.device("cpu"))
        leading_tokens = model.leading_tokens if any(view.pooling == "patches" for view in views) else 0
        append_pooling(graph, views, width, head, is_text, leading_tokens)
        RemoveUnusedNodesPass()(graph)  # and with them the layers past the deepest view
        ClearMetadataAndDocStringPass()(graph)  # a tracer notes the path of every source file
    # Weights always lie beside the graph, whose own file can't pass 2 GB. Shape inference reads the small ones.
    ir.save(graph, folder / GRAPH, external_data=f"{GRAPH}.data", size_threshold_bytes=1024)
    return folder / GRAPH


def _encoder(model: Any, spec: ExportSpec, plan: Plan, folder: Path) -> ir.Model:
    half = plan.precision == "fp16"
    if isinstance(spec.source, Path):
        return adopt(spec.source, half)
    if spec.source == "optimum":
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            return adopt(export_with_optimum(model.checkpoint, spec.tower, plan.fuses, Path(scratch)), half)
    layers = sorted({layer for view in spec.views if (layer := View.parse(view).layer) is not None})
    return trace(model, spec.tower, layers, row_shape(model, spec.tower))


def _fuse(graph: ir.Model, provider: str) -> None:
    from transformers.exporters.onnxruntime_fusions import fuse_for_onnxruntime

    with hushed():
        fuse_for_onnxruntime(graph, provider)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Exporters and runtimes raise classes of their own, with pages of text."""
    try:
        yield
    except (FstoreError, OSError):
        raise
    except Exception as error:
        reason = reason_of(error)
        raise ModelError(f"{failure}: {reason}.\nTry another exporter, or use --backend torch.") from error
