"""Vectors that release 0.1 computed wrongly. Their versions are stale, and no other is."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.errors import DamagedError
from featurestore.store.features.versions import Version
from featurestore.store.io.documents import Document, digest
from featurestore.util.cache import cache_folder

BARE = "{text}"
TEXT_FAMILIES = ("bert", "decoder", "any_text", "any_sentence")


def fault_of(version: Version) -> str | None:
    """What is wrong with a version's vectors, if anything is known to be."""
    if _has_misplaced_prompt(version):
        return "was made with a prompt that sentence-transformers applies differently"
    if len(zero_rows(version)):
        return "holds zeros for a text with no tokens"
    return None


def zero_rows(version: Version) -> np.ndarray:
    """The positions of the zeros that were stored for texts with no tokens. Each version is searched once."""
    recipe = version.recipe
    may_be_empty = recipe.get("family") in TEXT_FAMILIES and recipe.get("template") == BARE
    if not (may_be_empty and _is_early(version)):
        return np.empty(0, np.int64)
    array = version.arrays[version.default_view]
    name = digest("".join(array.chunks).encode())
    with suppress(OSError, ValueError):
        return np.array(json.loads((cache_folder("zero-rows") / name).read_text()), np.int64)
    found = []
    try:
        for start in range(0, version.rows, array.chunk_rows):
            positions = np.arange(start, min(start + array.chunk_rows, version.rows))
            vectors = np.empty((len(positions), array.shape[1]), np.float32)
            array.read_rows(positions, vectors, positions - start)
            found += positions[~vectors.any(axis=1)].tolist()
    except DamagedError:  # which a read reports, with its own repair
        return np.array(found, np.int64)
    with suppress(OSError):
        (cache_folder("zero-rows") / name).write_text(json.dumps(found))
    return np.array(found, np.int64)


def may_treat_prompt_apart(recipe: Document) -> bool:
    """Whether `treats_prompt_apart` can hold, as far as the recipe alone tells."""
    template = recipe["template"]
    return recipe["family"] == "any_sentence" or template == "chat" or template != template.lower()


def treats_prompt_apart(recipe: Document, folder: Path) -> bool:
    """Whether a sentence pipeline does more with this recipe's prompt than join it to the text."""
    template = recipe["template"]
    files = [*folder.glob("**/config.json"), *folder.glob("**/sentence_*_config.json")]
    modules = list(map(_settings, files))
    pools_without_it = any(module.get("include_prompt") is False for module in modules)
    if recipe["family"] != "any_sentence":
        lowercases = any(module.get("do_lower_case") for module in modules)
        return pools_without_it if template == "chat" else lowercases and template != template.lower()
    is_system_message = any("message" in (module.get("modality_config") or ()) for module in modules)
    has_prefix = not template.startswith(BARE)
    return bool(default_prompt(folder)) or (has_prefix and (pools_without_it or is_system_message))


def default_prompt(folder: Path) -> str:
    """The prompt that a sentence pipeline uses when it is given none."""
    settings = _settings(folder / "config_sentence_transformers.json")
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""


def _is_early(version: Version) -> bool:
    """Whether it was computed before these faults were mended, which added a field to a model's settings."""
    return "recipe" in version.settings and "pipeline_prompt" not in version.settings["recipe"]


def _has_misplaced_prompt(version: Version) -> bool:
    """This is known only where the model's files are at hand. Nothing is downloaded."""
    recipe = version.recipe
    if not _is_early(version) or "sentence" not in version.views or recipe.get("template", BARE) == BARE:
        return False
    folder = _folder_at_hand(version) if may_treat_prompt_apart(recipe) else None
    return folder is not None and treats_prompt_apart(recipe, folder)


def _folder_at_hand(version: Version) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    source = version.settings["source"]
    commit = version.recipe["weights"].partition("@")[2]
    listing: Any = Path(source, "modules.json")
    if commit.isalnum():
        with suppress(ValueError):
            listing = try_to_load_from_cache(source, "modules.json", revision=commit)
    return Path(listing).parent if isinstance(listing, str | Path) and Path(listing).is_file() else None


def _settings(path: Path) -> Document:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
