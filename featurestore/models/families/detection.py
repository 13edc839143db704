"""Which family a checkpoint belongs to, and what it can do."""

from dataclasses import replace
from typing import Any

from featurestore.errors import ModelError
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families import all_families, explained, family_class
from featurestore.models.traits import Traits


def describe(checkpoint: Checkpoint, images_only: bool = False) -> tuple[str, Traits]:
    """A checkpoint's family, and what it can do."""
    from featurestore.models.sentence import with_pipeline

    with explained(checkpoint):
        family = "clip_vision" if images_only else _detect(checkpoint)
        traits = _with_saved_quantization(family_class(family, checkpoint).describe(checkpoint), checkpoint)
        return family, with_pipeline(traits, checkpoint)


def _detect(checkpoint: Checkpoint) -> str:
    """The family that lists the checkpoint's `model_type`, or else the generic one for its kind of input."""
    from featurestore.models.sentence import is_plain_pipeline

    config = checkpoint.json("config.json")
    if checkpoint.json("modules.json") and (_has_image_processor(checkpoint) or not is_plain_pipeline(checkpoint)):
        return "any_sentence"
    if not config:
        raise ModelError(f"{checkpoint.source} has no config.json. Name a folder written by save_pretrained().")
    for family, spec in all_families().items():
        if config.get("model_type") in spec.model_types and (spec.replaces_own_code or _is_stock(checkpoint)):
            return family
    if not _has_image_processor(checkpoint):
        return "any_text"
    for family in ("dual", "any_vlm"):
        generic: Any = family_class(family, checkpoint)
        if generic.fits(checkpoint):
            return family
    return "any_vision"


def _has_image_processor(checkpoint: Checkpoint) -> bool:
    is_timm = "pretrained_cfg" in checkpoint.json("config.json")  # which keeps its preprocessing there
    own_file = checkpoint.json("preprocessor_config.json")
    is_for_audio = "sampling_rate" in own_file and "image_processor_type" not in own_file
    return (
        is_timm or "image_processor" in checkpoint.json("processor_config.json") or bool(own_file and not is_for_audio)
    )


def _with_saved_quantization(traits: Traits, checkpoint: Checkpoint) -> Traits:
    """Add the quantization that the weights were saved in, which transformers follows whatever it is asked."""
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


def _is_stock(checkpoint: Checkpoint) -> bool:
    """Whether the layers are transformers' own, with rotary frequencies that don't depend on a row's length."""
    config = checkpoint.json("config.json")
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    unusual = text.get("is_decoder") or text.get("use_bidirectional_attention") or text.get("is_causal") is False
    unusual = unusual or text.get("final_logit_softcapping")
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
