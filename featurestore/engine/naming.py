"""From what a user calls a model to the settings that it runs with."""

from pathlib import Path

from featurestore.engine.backends import suited
from featurestore.errors import warn
from featurestore.models.checkpoint import resolve_source
from featurestore.models.presets import Preset, presets
from featurestore.models.settings import ModelOptions, ModelSettings, resolve_settings
from featurestore.store import Store
from featurestore.util.names import check_name, slug


def model_settings(
    store: Store,
    dataset: str,
    model: str | Path,
    options: ModelOptions,
    name: str | None = None,
    device: str | None = None,
    rehash: bool = False,
    backend: str | None = None,
) -> ModelSettings:
    """`model` is a preset, a name that the store knows, a folder or a hub id. A changed field is a warning."""
    preset = presets().get(str(model)) or Preset("", str(model))
    own_name = preset.name or _default_name(preset.source)
    known = None if preset.name or own_name != str(model) or Path(model).is_dir() else _stored(store, dataset, own_name)
    if known:
        preset = Preset(known.origin, known.source)
    name = check_name("model", name) if name else own_name
    stored = _stored(store, dataset, name) or known
    settings = suited(resolve_settings(name, preset, stored, options, device, rehash), stored, options, backend, device)
    if stored and (changes := settings.recipe.changes_from(stored.recipe)):
        warn(f"The recipe of {name} changes: {'; '.join(changes)}.")
    return settings


def _default_name(source: str) -> str:
    located = Path(resolve_source(source))
    return slug(located.name if located.is_absolute() else source)


def _stored(store: Store, dataset: str, name: str) -> ModelSettings | None:
    document = store.model_settings(dataset, name)
    return ModelSettings.from_json(document) if document else None
