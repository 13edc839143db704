"""A saved run as a resident model, with its encoders on the engine."""

from typing import Any

from featurestore.engine.backends import Machine
from featurestore.engine.naming import Folders, with_current_folders
from featurestore.engine.onnx.standalone.cached import cached_encoder
from featurestore.engine.resident import ResidentEncoder
from featurestore.evaluation.runs.run import Run
from featurestore.evaluation.runs.saved_classifier import SavedClassifier
from featurestore.models.settings import ModelSettings
from featurestore.serving.models.model import Placement, ResidentModel
from featurestore.serving.models.needs import Needs
from featurestore.serving.models.vectors import VectorModel
from featurestore.store import Store


def model_of_run(store: Store, run: Run, classifier: Any, weights: Folders, placement: Placement) -> ResidentModel:
    name = run.id or run.classifier
    if run.asks_model:
        from featurestore.serving.models.generative import GenerativeModel

        settings = with_current_folders(store, ModelSettings.from_json(run.details["model"]), weights)
        return GenerativeModel(name, name, run.to_record() | {"id": run.id}, settings, placement)
    restored = SavedClassifier(store, run, classifier, placement.device).restored
    restored.facts = {**restored.facts, "id": run.id}
    needs = Needs.of(store, run, restored.columns, weights)
    encoders = {encoder: _on_engine(needs, encoder, placement) for encoder in needs.settings}
    return VectorModel(name, name, needs.columns, needs.features, encoders, restored)


def _on_engine(needs: Needs, encoder: str, placement: Placement) -> ResidentEncoder:
    settings = needs.settings[encoder]
    if placement.rows and (cached := cached_encoder(settings, needs.views[encoder], placement.device, placement.rows)):
        return cached.resident
    from featurestore.serving.encoders.engine import EngineEncoder

    machine = Machine(None, placement.device, placement.trust_remote_code)
    return EngineEncoder(settings, needs.views[encoder], machine)
