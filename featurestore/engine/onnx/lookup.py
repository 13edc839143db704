"""Finding the exports to run a job on. With those in the cache, no exporter is imported and no weights are loaded."""

import logging
from collections.abc import Mapping
from contextlib import suppress

import torch

from featurestore.engine.onnx.cache import Export, ExportCache
from featurestore.engine.onnx.plans import PRECISIONS, read_plan
from featurestore.engine.onnx.runner import Exported, OnnxRunner
from featurestore.engine.onnx.runtime import providers
from featurestore.engine.rows.windows import Samples
from featurestore.errors import FstoreError, InputError
from featurestore.models.base import Model
from featurestore.models.settings import ModelSettings
from featurestore.version import __version__

log = logging.getLogger(__name__)


def exported_runner(
    model: Model,
    settings: ModelSettings,
    samples: Samples,
    backend: str | None,
    asked_device: str | None,
    trust_remote_code: bool,
) -> OnnxRunner:
    """A runner on the cached exports. Towers that are missing from the cache are exported first."""
    precision = settings.recipe.precision
    provider = providers.provider_for(backend, asked_device, precision)
    device = providers.require(provider, asked_device)
    if precision not in (offered := PRECISIONS[provider]):
        raise InputError(
            f"{settings.name} is set to {precision}, but an export on {provider} runs in {' or '.join(offered)}. "
            f"Give --precision {offered[0]}, which computes its vectors afresh, or use --backend torch."
        )
    exports = _cached(model, provider, device, samples)
    for tower in [tower for tower in samples if tower not in exports]:
        from featurestore.engine.onnx.exporter import Exporter
        from featurestore.engine.onnx.graph.build import ExportSpec

        window, views = samples[tower]
        plan = read_plan(providers.usual_plan(provider)).changed(provider, precision)
        exporter = Exporter(settings, plan, device, trust_remote_code)
        export = exporter.export(ExportSpec(tower, views), window.rows, reuse=True)
        exports[tower] = export
        log.info(
            "It passed the gate, and runs at %.2f× the speed of torch in %s.", export.speedup, export.torch_precision
        )
    return _runner(model, exports, device)


def faster_runner(model: Model, device: torch.device, samples: Samples) -> OnnxRunner | None:
    """The fastest provider on which every tower of the job was timed faster than torch, if there is one."""
    ready = []
    for provider in {"cpu": ["cpu"], "cuda": ["cuda", "tensorrt"]}.get(device.type, []):
        with suppress(FstoreError):  # a provider that nobody asked for may be missing
            providers.require(provider, str(device))
            if (exports := _cached(model, provider, device, samples)) and exports.keys() == samples.keys():
                ready.append((min(map(_known_speedup, exports.values())), exports))
    speedup, exports = max(ready, key=lambda pair: pair[0], default=(0, {}))
    if speedup <= 1:
        return None
    log.info("Using an export that was timed at %.2f× the speed of torch here.", speedup)
    return _runner(model, exports, device)


def _known_speedup(export: Export) -> float:
    """Another version's timing is of other kernels."""
    return export.speedup if export.timed_by == __version__ else 0


def _cached(model: Model, provider: str, device: torch.device, samples: Samples) -> dict[str, Export]:
    hardware = providers.hardware(provider, device)
    found = {
        tower: ExportCache(model.recipe, tower, provider, hardware).find(views) for tower, (_, views) in samples.items()
    }
    return {tower: export for tower, export in found.items() if export}


def _runner(model: Model, exports: Mapping[str, Export], device: torch.device) -> OnnxRunner:
    towers = {tower: Exported(export.folder, export.plan, export.may_pad) for tower, export in exports.items()}
    runner = OnnxRunner(model, towers, device)
    first = next(iter(exports.values()))
    runner.provenance = {"runtime": first.hardware, "exporter": first.exporter}
    runner.provenance["check"] = {"path": "export", "gate": first.gate["measure"], "figure": first.gate["figure"]}
    if device.type == "cpu":
        runner.provenance["device"] = "cpu"  # whichever device torch would have chosen
    return runner
