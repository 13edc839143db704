"""Finding a stored recipe's model after its folder has moved. A folder is known by its files' digest, not its path."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from featurestore.errors import ModelError
from featurestore.models.adapters import adapter_identity
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.settings import ModelSettings
from featurestore.store import Store

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def with_current_folders(store: Store, settings: ModelSettings, weights: Folders) -> ModelSettings:
    """The same recipe, with the folders that hold its weights and adapter today.

    They are looked for among `weights`, in the recipe's own places, and where the store's models were last found.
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
