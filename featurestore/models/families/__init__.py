"""Model families. Each module here has one class, `Family`, and is imported only when a model is opened."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from featurestore.errors import FstoreError, ModelError
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.traits import Traits

if TYPE_CHECKING:
    from featurestore.models.base import Model


class Entry(NamedTuple):
    revision: int  # raise it when a change to the family's code changes its numbers
    model_types: tuple[str, ...] = ()  # only those that a test covers
    replaces_own_code: bool = False


FAMILIES = {
    "decoder": Entry(1, ("llama", "mistral", "gemma", "qwen2", "qwen3")),
    "bert": Entry(1, ("bert", "roberta", "xlm-roberta")),
    "idefics3": Entry(1, ("idefics3",)),
    "idefics2": Entry(1, ("idefics2",)),
    "llava": Entry(1, ("llava",)),
    "paligemma": Entry(1, ("paligemma",)),
    "qwen": Entry(1, ("qwen",), replaces_own_code=True),
    "qwen2_5_vl": Entry(1, ("qwen2_5_vl",)),
    "clip_vision": Entry(1),
    "dual": Entry(1, ("siglip", "clip")),
    "any_text": Entry(1),
    "any_vision": Entry(1),
    "any_vlm": Entry(1),
    "any_sentence": Entry(1),
}


def revision(family: str) -> int:
    if family not in FAMILIES:
        raise ModelError(f"This release has no model family {family!r}. Upgrade fstore.")
    return FAMILIES[family].revision


def family_class(family: str, checkpoint: Checkpoint) -> "type[Model]":
    revision(family)
    if _has_own_code(checkpoint) and not (checkpoint.trust_remote_code or FAMILIES[family].replaces_own_code):
        raise ModelError(
            f"{checkpoint.source} brings its own code, and a stock class might compute something else. "
            "Read that code, then pass --trust-remote-code to run it."
        )
    return importlib.import_module(f"{__name__}.{family}").Family


def describe(checkpoint: Checkpoint, images_only: bool = False) -> tuple[str, Traits]:
    """A checkpoint's family, and what it can do."""
    from featurestore.models.sentence import with_pipeline

    with explained(checkpoint):
        family = "clip_vision" if images_only else _detect(checkpoint)
        traits = _with_saved_quantization(family_class(family, checkpoint).describe(checkpoint), checkpoint)
        return family, with_pipeline(traits, checkpoint)


@contextmanager
def explained(checkpoint: Checkpoint) -> Iterator[None]:
    """Whatever a library raises about a checkpoint's files becomes one line that names the checkpoint."""
    try:
        yield
    except FstoreError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Can't load {checkpoint.source}: {type(error).__name__}: {reason}") from error


def _detect(checkpoint: Checkpoint) -> str:
    from featurestore.models.sentence import is_plain_pipeline

    config = checkpoint.json("config.json")
    if checkpoint.json("modules.json") and not is_plain_pipeline(checkpoint):
        return "any_sentence"
    if not config:
        raise ModelError(f"{checkpoint.source} has no config.json. Name a folder written by save_pretrained().")
    for family, entry in FAMILIES.items():
        if config.get("model_type") in entry.model_types and (entry.replaces_own_code or _is_stock(checkpoint)):
            return family
    sees = checkpoint.json("preprocessor_config.json") or "image_processor" in checkpoint.json("processor_config.json")
    if not sees:
        return "any_text"
    if "vision_config" not in config:
        return "any_vision"
    return "dual" if family_class("dual", checkpoint).fits(checkpoint) else "any_vlm"  # type: ignore[attr-defined]


def _with_saved_quantization(traits: Traits, checkpoint: Checkpoint) -> Traits:
    """transformers follows a checkpoint's own quantization whatever it is asked, so the recipe must too."""
    config = checkpoint.json("config.json")
    saved = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not saved or traits.quantization:
        return traits
    if saved.get("load_in_4bit") and saved.get("bnb_4bit_quant_type") == "nf4":
        return replace(traits, precision="nf4", precisions=["nf4"], quantization="bitsandbytes NF4, as published")
    raise ModelError(
        f"{checkpoint.source} is already quantized ({saved.get('quant_method', 'bitsandbytes')}), in a form that "
        "fstore doesn't run. Name the unquantized checkpoint, with --precision nf4 or int8."
    )


def _has_own_code(checkpoint: Checkpoint) -> bool:
    files = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
    return any(checkpoint.json(name).get("auto_map") for name in files)


def _is_stock(checkpoint: Checkpoint) -> bool:
    """Whether the layers are transformers' own, with rotary frequencies that don't depend on a row's length."""
    config = checkpoint.json("config.json")
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    unusual = text.get("is_decoder") or text.get("use_bidirectional_attention") or text.get("is_causal") is False
    if config.get("model_type") == "paligemma":  # PaliGemma 2 caps its attention scores, and has windows
        unusual = text.get("model_type", "gemma") != "gemma"
    if config.get("model_type") == "llava":  # it joins any tower to any language model
        parts = (
            config.get("vision_config", {}).get("model_type", "clip_vision_model"),
            text.get("model_type", "llama"),
        )
        unusual = unusual or parts != ("clip_vision_model", "llama")
    by_length = rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope")
    return not (config.get("auto_map") or by_length or unusual)
