"""`featurestore.export_model`: export a model's towers ahead of a job, under a plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.datasets import Cell, Dataset
from featurestore.engine.naming import model_settings
from featurestore.engine.onnx.cache import Export
from featurestore.engine.onnx.exporter import TEXTS, Exporter
from featurestore.engine.onnx.graph.adopt import graph_file, tower_of_graph
from featurestore.engine.onnx.graph.build import ExportSpec
from featurestore.engine.onnx.plans import read_plan
from featurestore.engine.onnx.runtime import providers
from featurestore.engine.onnx.support import check_exportable, in_precision
from featurestore.errors import InputError, suggest
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.models.views import views_for
from featurestore.store import Key, Store
from featurestore.store import open as open_store

EXPORTERS = ("transformers", "optimum")


def export_model(
    store: Store | str | Path,
    model: str | Path,
    *,
    plan: str | Path | None = None,
    provider: str | None = None,
    precision: str | None = None,
    exporter: str | None = None,
    graph: str | Path | None = None,
    tower: str | None = None,
    pooling: str | Sequence[str] = (),
    layers: int | Sequence[int] = (),
    dataset: str | None = None,
    device: str | None = None,
    **options: Any,
) -> list[Export]:
    """Export each tower, check it against torch, time it, and keep it in the cache for `materialize`.

    The store gives the model's recipe and the rows to check on; it may be empty, and is never written. `provider` and
    `precision` override the plan's. `options` are weights, revision, prompt, max_tokens and trust_remote_code.
    """
    if exporter not in (None, *EXPORTERS):
        raise InputError(f"Unknown exporter {exporter!r}. {suggest(str(exporter), EXPORTERS)}")
    if exporter and graph:
        raise InputError("A graph that is adopted needs no exporter. Give either --graph or --exporter.")
    usual = provider or providers.provider_for(None, device, precision)
    chosen = read_plan(plan or providers.usual_plan(usual)).changed(provider, precision)
    store = open_store(store)
    asked = ModelOptions(**options)
    table = store.dataset(dataset) if dataset or store.datasets() else None
    settings = model_settings(store, table.name if table else "none", model, asked)
    check_exportable(settings)
    maker = Exporter(
        in_precision(settings, chosen.precision),
        chosen,
        providers.require(chosen.provider, device),
        asked.trust_remote_code,
    )

    source: str | Path = graph_file(graph) if graph else exporter or EXPORTERS[0]
    if isinstance(source, Path):
        tower = tower_of_graph(source)
    if tower and tower not in settings.traits.towers:
        raise InputError(f"{settings.name} has no {tower} tower. Check --model against --graph or --tower.")
    pooling = [pooling] if isinstance(pooling, str) else pooling
    layers = [layers] if isinstance(layers, int) else layers
    exports = []
    for name in [tower] if tower else settings.traits.towers:
        inputs = [one for one in table.inputs if settings.traits.tower_for(table.kinds(one)) == name] if table else []
        views = views_for(pooling, layers, settings.traits.poolings, settings.traits.towers[name].depth)
        stored = _stored_views(store, table, settings, inputs) if table else []
        spec = ExportSpec(name, list(dict.fromkeys([settings.traits.default_view, *views, *stored])), source)
        exports.append(maker.export(spec, _some_rows(table, inputs) if table and inputs else []))
    return exports


def _stored_views(store: Store, table: Dataset, settings: ModelSettings, inputs: Sequence[str]) -> list[str]:
    """A job keeps the views that a feature has, so an export without them would be of no use to it."""
    keys = (Key(table.name, settings.name, name, split) for name in inputs for split in table.splits)
    return [view for key in keys if (version := store.latest(key)) and version.fingerprint for view in version.views]


def _some_rows(table: Dataset, inputs: Sequence[str]) -> list[tuple[Cell, ...]]:
    table = table.with_fresh_images(inputs=inputs)
    random = np.random.default_rng(0)
    rows = []
    for name in inputs:
        for split in table.splits:
            positions = table.contents(name, split).positions
            rows += table.shown(name, split, np.sort(random.permutation(positions)[:TEXTS]))
    distinct = list(dict.fromkeys(rows))
    return [distinct[index] for index in random.permutation(len(distinct))]
