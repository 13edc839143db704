"""Putting an encoder into a package as ONNX graphs, once its rows are shown to be prepared as the engine does."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from featurestore.engine.onnx.cache import Export
from featurestore.engine.onnx.exporter import Exporter
from featurestore.engine.onnx.graph.build import ExportSpec
from featurestore.engine.onnx.plans import read_plan, shipped_plans
from featurestore.engine.onnx.runtime.options import GRAPH
from featurestore.engine.onnx.standalone.graph import Graph
from featurestore.engine.onnx.standalone.steps import graph_of, steps_for
from featurestore.engine.onnx.support import check_exportable, in_precision
from featurestore.engine.resident import Content
from featurestore.errors import ModelError
from featurestore.models.settings import ModelSettings
from featurestore.util.arrays.tokens import is_token_view


def write_graphs(
    settings: ModelSettings,
    views: dict[str, list[str]],
    contents: dict[str, list[Content]],
    precision: str,
    folder: Path,
    trust_remote_code: bool,
) -> dict[str, Graph]:
    """Write each tower's graph into a subfolder. A `ModelError` says why that can't be done.

    `contents` are some of the user's own for each tower, which the checks run on.
    """
    check_exportable(settings)
    if any(is_token_view(view) for names in views.values() for view in names):
        raise ModelError("An export gives pooled views only.")
    model = in_precision(settings, "fp32").open(trust_remote_code)
    steps: dict[str, Any] = {}
    for tower in views:
        (folder / tower).mkdir(parents=True)
        steps[tower] = steps_for(tower, model, contents[tower], folder / tower)
    plan = read_plan(shipped_plans()["cpu"]).changed(precision=precision)
    exporter = Exporter(in_precision(settings, precision), plan, torch.device("cpu"), trust_remote_code)
    graphs = {}
    for tower, names in views.items():
        export = _export(exporter, ExportSpec(tower, names), contents[tower])
        for file in export.folder.glob(f"{GRAPH}*"):
            shutil.copyfile(file, folder / tower / file.name)
        graphs[tower] = graph_of(export, steps[tower])
    return graphs


def _export(exporter: Exporter, spec: ExportSpec, contents: Sequence[Content]) -> Export:
    """A graph of just these views, and so of no deeper layer than they need. One from the cache will do."""
    export = exporter.export(spec, contents, reuse=True)
    if set(export.views) == set(spec.views) and export.exporter == spec.source:
        return export
    return exporter.export(spec, contents)
