"""Finding the settings that a model runs with: from what a user calls it, or from a recipe whose folder has moved."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from featurestore.engine.backends import suited
from featurestore.errors import InputError, ModelError, NotFoundError, warn
from featurestore.models.checkpoint import Checkpoint, resolve_source
from featurestore.models.networks.adapters import adapter_identity
from featurestore.models.presets import Preset, presets
from featurestore.models.prompts.template import with_columns_marked
from featurestore.models.settings import ModelOptions, ModelSettings, resolve_settings
from featurestore.store import Store
from featurestore.util.names import check_name, slug

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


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
    """Resolve a preset, a name that the store knows, a folder or a hub id. It warns when the recipe changes."""
    preset = presets().get(str(model)) or Preset("", str(model))
    own_name = preset.name or _default_name(preset.source)
    is_name = own_name == str(model) and (preset.name or not Path(model).is_dir())
    known = _stored(store, dataset, own_name) if is_name else None
    if known and known.origin == preset.name:
        known = None
    if known:  # also where a later release has given its name to a preset
        preset = Preset(known.origin, known.source)
    name = check_name("model", name) if name else own_name
    stored = _stored(store, dataset, name) or known
    if options.prompt and not (stored and stored.recipe.template == options.prompt):
        options = replace(options, prompt=marked_prompt(store, dataset, options.prompt))
    settings = suited(resolve_settings(name, preset, stored, options, device, rehash), stored, options, backend, device)
    if stored and (changes := settings.recipe.changes_from(stored.recipe)):
        warn(f"The recipe of {name} changes: {'; '.join(changes)}.")
    return settings


def marked_prompt(store: Store, dataset: str, prompt: str) -> str:
    """A prompt as a recipe holds it. The label counts among the columns here, so that naming it can be refused."""
    with suppress(NotFoundError):
        return with_columns_marked(prompt, store.dataset(dataset).column_names)
    return prompt


def save_variant(
    store: Store, dataset: str, settings: ModelSettings, suffix: str, options: ModelOptions
) -> ModelSettings:
    """Store a model with some options changed as NAME-SUFFIX, so that its own features stay as they are."""
    name = check_name("model", f"{settings.name}-{suffix}")
    if (other := _stored(store, dataset, name)) and other.origin != settings.origin:
        raise InputError(
            f"The name {name!r} is needed here, and stands for {other.origin}. Remove it with `fstore rm`."
        )
    variant = resolve_settings(name, Preset(settings.origin, settings.source), settings, options)
    store.save_model_settings(dataset, name, variant.to_json())
    return variant


def _default_name(source: str) -> str:
    located = Path(resolve_source(source))
    return slug(located.name if located.is_absolute() else source)


def _stored(store: Store, dataset: str, name: str) -> ModelSettings | None:
    document = store.model_settings(dataset, name)
    return ModelSettings.from_json(document) if document else None


def with_current_folders(store: Store, settings: ModelSettings, weights: Folders) -> ModelSettings:
    """The same recipe, with the folders that hold its weights and adapter today.

    A folder is known by its files' digest. They are looked
    for among `weights`, in the recipe's own places, and where the store's models were last found.
    """
    named = [weights] if isinstance(weights, str | os.PathLike) else weights
    given = [str(Path(folder).expanduser().resolve()) for folder in named]
    known = store.all_model_settings()
    recipe = settings.recipe
    source = settings.source
    adapter = settings.adapter
    if Checkpoint(source).is_local:
        others = [each["source"] for each in known if each.get("recipe", {}).get("weights") == recipe.weights]
        source = _find(source, given, others, recipe.weights, lambda folder: Checkpoint(folder).identity())
    if adapter and recipe.adapter:
        others = [each["adapter"] for each in known if each.get("recipe", {}).get("adapter") == recipe.adapter]
        adapter = _find(adapter, given, others, recipe.adapter, adapter_identity)
    return replace(settings, source=source, adapter=adapter)


def _find(own: str, given: list[str], others: list[str], wanted: str, identity: Callable[[str], str]) -> str:
    for folder in dict.fromkeys([*given, own, *others]):
        with suppress(ModelError):
            if identity(folder) == wanted:
                return folder
    problem = f"The files in {own} have changed." if Path(own).is_dir() else f"There is no model folder {own}."
    if given:
        problem += f" The recipe's files are not in {' or '.join(given)} either."
    raise ModelError(f"{problem} Name the folder that now holds the model with --weights DIR.")
