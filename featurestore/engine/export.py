"""`featurestore.export_model`: export a model's towers ahead of a job, under a plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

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
from featurestore.engine.targets import Pooling, listed
from featurestore.errors import InputError
from featurestore.models.recipe import Precision
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.models.views import views_for
from featurestore.store import Key, Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.tokens import is_token_view


@public
def export_model(
    store: Store | str | Path,
    model: str | Path,
    *,
    plan: str | Path | None = None,
    provider: Literal["cpu", "cuda", "tensorrt"] | None = None,
    precision: Precision | None = None,
    exporter: Literal["transformers", "optimum"] | None = None,
    graph: str | Path | None = None,
    tower: Literal["text", "image"] | None = None,
    pooling: Pooling | Sequence[Pooling] = (),
    layers: int | Sequence[int] = (),
    prompt: str | None = None,
    max_tokens: int | None = None,
    weights: str | Path | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    dataset: str | None = None,
    device: str | None = None,
) -> list[Export]:
    """Export an encoder to ONNX Runtime or TensorRT, check it against torch, time it, and cache it for `materialize`.

    Args:
        store: It gives the model's recipe and the rows to check on. It may be empty, and is never written.
        model: A preset, a hub id, a folder, or a name that the store knows.
        plan: A TOML file, or `"a100"`, `"h100"` or `"cpu"`. By default, the one that suits this machine.
        provider: Overrides the plan's.
        precision: Overrides the plan's.
        exporter: What makes the graph. By default, transformers.
        graph: A graph that Optimum exported, to adopt in place of exporting one.
        tower: Of a model that has both. By default, each.
        pooling: Views to export beside the default one and those that are stored.
        layers: Layers to export views of.
        prompt: As for `materialize`.
        max_tokens: As for `materialize`.
        weights: As for `materialize`.
        revision: As for `materialize`.
        trust_remote_code: As for `materialize`.
        dataset: Its name, if the store has several.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`.

    Returns:
        One export for each tower.

    Example:
        ```python
        [export] = featurestore.export_model(store, "minilm", plan="cpu")
        print(export.gate["figure"], export.speedup)
        ```
    """
    if exporter and graph:
        raise InputError("A graph that is adopted needs no exporter. Give either --graph or --exporter.")
    usual = provider or providers.provider_for(None, device, precision)
    chosen = read_plan(plan or providers.usual_plan(usual)).changed(provider, precision)
    store = open_store(store)
    asked = ModelOptions(weights, revision, None, prompt, max_tokens, trust_remote_code)
    data = store.dataset(dataset) if dataset or store.datasets() else None
    settings = model_settings(store, data.name if data else "none", model, asked)
    check_exportable(settings)
    maker = Exporter(
        in_precision(settings, chosen.precision),
        chosen,
        providers.require(chosen.provider, device),
        asked.trust_remote_code,
    )

    source: str | Path = graph_file(graph) if graph else exporter or "transformers"
    only = tower_of_graph(source) if isinstance(source, Path) else tower
    if only and only not in settings.traits.towers:
        raise InputError(f"{settings.name} has no {only} tower. Check --model against --graph or --tower.")
    exports = []
    for name in [only] if only else settings.traits.towers:
        inputs = [one for one in data.inputs if settings.traits.tower_for(data.kinds(one)) == name] if data else []
        views = views_for(
            listed(pooling), listed(layers), settings.traits.poolings_of(name), settings.traits.towers[name].depth
        )
        stored = _stored_views(store, data, settings, inputs) if data else []
        spec = ExportSpec(name, list(dict.fromkeys([settings.traits.default_view, *views, *stored])), source)
        exports.append(maker.export(spec, _some_rows(data, inputs) if data and inputs else []))
    return exports


def _stored_views(store: Store, data: Dataset, settings: ModelSettings, inputs: Sequence[str]) -> list[str]:
    """The views that the features have. A job keeps them, so an export without them would be of no use to it."""
    keys = (Key(data.name, settings.name, name, split) for name in inputs for split in data.splits)
    views = [view for key in keys if (version := store.latest(key)) and version.fingerprint for view in version.views]
    return [view for view in views if not is_token_view(view)]


def _some_rows(data: Dataset, inputs: Sequence[str]) -> list[tuple[Cell, ...]]:
    data = data.with_fresh_images(inputs=inputs)
    random = np.random.default_rng(0)
    rows = []
    for name in inputs:
        for split in data.splits:
            positions = data.contents(name, split).positions
            rows += data.shown(name, split, np.sort(random.permutation(positions)[:TEXTS]))
    distinct = list(dict.fromkeys(rows))
    return [distinct[index] for index in random.permutation(len(distinct))]
