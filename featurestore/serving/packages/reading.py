"""A package as a resident model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from featurestore.engine.onnx.standalone.graph import GraphEncoder
from featurestore.engine.resident import ResidentEncoder
from featurestore.evaluation.runs.arrays import unpack
from featurestore.probes.saved import Restored
from featurestore.serving.models.model import Placement, ResidentModel
from featurestore.serving.models.vectors import VectorModel
from featurestore.serving.packages.manifest import (
    ADAPTER,
    CLASSIFIER,
    ENCODERS,
    WEIGHTS,
    Manifest,
    PackagedEncoder,
    read_manifest,
)
from featurestore.serving.packages.self_check import run_check

if TYPE_CHECKING:
    from featurestore.models.settings import ModelSettings


def load_package(folder: Path, placement: Placement) -> ResidentModel:
    """Check a package's digests, load it, and check what it computes."""
    manifest = read_manifest(folder)
    manifest.check_files(folder)
    model = unchecked_model(folder, manifest, placement)
    run_check(model, folder, {name: encoder.precision for name, encoder in manifest.encoders.items()})
    return model


def unchecked_model(folder: Path, manifest: Manifest, placement: Placement) -> ResidentModel:
    folder = folder.absolute()
    if manifest.asks_model:
        from featurestore.serving.models.generative import GenerativeModel

        [(name, packaged)] = manifest.encoders.items()
        facts = manifest.run | {"details": manifest.run["details"] | {"model": packaged.settings}}
        settings = _settings(folder / ENCODERS / name, packaged)
        return GenerativeModel(folder.name, manifest.version, facts, settings, placement)
    encoders = {name: _encoder(folder / ENCODERS / name, each, placement) for name, each in manifest.encoders.items()}
    classifier = Restored(manifest.run, unpack((folder / CLASSIFIER).read_bytes()), placement.device or "cpu")
    return VectorModel(folder.name, manifest.version, manifest.columns, manifest.features, encoders, classifier)


def _encoder(folder: Path, packaged: PackagedEncoder, placement: Placement) -> ResidentEncoder:
    if packaged.graphs:
        folders = {tower: folder / tower for tower in packaged.graphs}
        return GraphEncoder(folders, packaged.graphs, packaged.views, placement.device, placement.cores)
    from featurestore.engine.backends import Machine
    from featurestore.serving.encoders.engine import EngineEncoder

    machine = Machine(None, placement.device, placement.trust_remote_code)
    return EngineEncoder(_settings(folder, packaged), packaged.views, machine)


def _settings(folder: Path, packaged: PackagedEncoder) -> "ModelSettings":
    """What the engine runs a model with, from the package's present place."""
    from featurestore.models.settings import ModelSettings

    settings = ModelSettings.from_json(packaged.settings or {})
    if packaged.copied:
        settings = replace(settings, source=str(folder / WEIGHTS))
    return replace(settings, adapter=settings.adapter and str(folder / ADAPTER))
