"""The model families: ours, and those that other packages add through the entry point group `fstore.families`.

A family's module has one class, `Family`. It is imported only when a model is opened, so planning needs no torch.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from featurestore.errors import FstoreError, ModelError, reason_of, warn
from featurestore.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from featurestore.models.base import Model

ENTRY_POINTS = "fstore.families"


@dataclass(frozen=True)
class FamilySpec:
    """What is known of a model family before its code is imported.

    Attributes:
        module: The module that holds its class `Family`.
        model_types: The values of `model_type`, in a checkpoint's config.json, that it takes.
        code_version: Part of every recipe. Raise it when a change to the family's code changes its vectors.
        replaces_own_code: Whether it runs checkpoints that bring their own code, without running that code.
    """

    module: str
    model_types: tuple[str, ...] = ()
    code_version: int = 1
    replaces_own_code: bool = False


# List only the model types that a test covers.
FAMILIES = {
    "decoder": FamilySpec(f"{__name__}.decoder", ("llama", "mistral", "gemma", "gemma3_text", "qwen2", "qwen3")),
    "bert": FamilySpec(f"{__name__}.bert", ("bert", "roberta", "xlm-roberta")),
    "modernbert": FamilySpec(f"{__name__}.modernbert", ("modernbert",)),
    "idefics3": FamilySpec(f"{__name__}.idefics3", ("idefics3",)),
    "idefics2": FamilySpec(f"{__name__}.idefics2", ("idefics2",)),
    "llava": FamilySpec(f"{__name__}.llava", ("llava",)),
    "paligemma": FamilySpec(f"{__name__}.paligemma", ("paligemma",)),
    "qwen": FamilySpec(f"{__name__}.qwen", ("qwen",), replaces_own_code=True),
    "qwen2_5_vl": FamilySpec(f"{__name__}.qwen2_5_vl", ("qwen2_5_vl",)),
    "qwen3_vl": FamilySpec(f"{__name__}.qwen3_vl", ("qwen3_vl",)),
    "clip_vision": FamilySpec(f"{__name__}.clip_vision"),
    "dual": FamilySpec(f"{__name__}.dual", ("siglip", "clip")),
    "any_text": FamilySpec(f"{__name__}.any_text"),
    "any_vision": FamilySpec(f"{__name__}.any_vision"),
    "any_vlm": FamilySpec(f"{__name__}.any_vlm"),
    "any_sentence": FamilySpec(f"{__name__}.any_sentence"),
}


def family_spec(name: str) -> FamilySpec:
    """The family of this name. Installed packages are searched only for a name that isn't ours."""
    if name in FAMILIES:
        return FAMILIES[name]
    for entry_point in entry_points(group=ENTRY_POINTS, name=name):
        return _load_spec(entry_point)
    raise ModelError(f"There is no model family {name!r} here. Install the package that adds it, or upgrade fstore.")


def all_families() -> dict[str, FamilySpec]:
    """Our families, then the installed ones by name. A broken package must not stop other models, so it only warns."""
    found = dict(FAMILIES)
    for entry_point in sorted(entry_points(group=ENTRY_POINTS), key=lambda each: each.name):
        if entry_point.name in found:
            warn(f"Skipped {entry_point.value}: there is already a model family {entry_point.name!r}. Rename it.")
            continue
        try:
            found[entry_point.name] = _load_spec(entry_point)
        except ModelError as error:
            warn(str(error))
    return found


def family_class(name: str, checkpoint: Checkpoint) -> "type[Model]":
    """Import a family's class, unless the checkpoint brings code of its own that the user hasn't trusted."""
    spec = family_spec(name)
    if _has_own_code(checkpoint) and not (checkpoint.trust_remote_code or spec.replaces_own_code):
        raise ModelError(
            f"{checkpoint.source} brings its own code, and a stock class might compute something else. "
            "Read that code, then pass --trust-remote-code to run it."
        )
    with explained(checkpoint):
        return importlib.import_module(spec.module).Family


@contextmanager
def explained(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn whatever a library raises about a checkpoint's files into one line that names the checkpoint."""
    try:
        yield
    except FstoreError:
        raise
    except Exception as error:
        raise ModelError(f"Can't load {checkpoint.source}: {type(error).__name__}: {reason_of(error)}.") from error


def _load_spec(entry_point: EntryPoint) -> FamilySpec:
    problem = f"Can't load the model family {entry_point.name!r} from {entry_point.value}"
    try:
        spec = entry_point.load()
    except Exception as error:
        raise ModelError(f"{problem}: {reason_of(error)}. Repair or uninstall its package.") from error
    if not isinstance(spec, FamilySpec):
        raise ModelError(f"{problem}: it is no FamilySpec. Repair or uninstall its package.")
    if isinstance(spec.model_types, str):  # `in` would match any part of it
        raise ModelError(f"{problem}: write its model_types as a tuple, ({spec.model_types!r},).")
    return spec


def _has_own_code(checkpoint: Checkpoint) -> bool:
    files = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
    return any(checkpoint.json(name).get("auto_map") for name in files)
