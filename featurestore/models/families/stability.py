"""Checks for models that no test of ours covers: a row's vector may depend on neither chance nor its batch mates."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from PIL import Image

from featurestore.errors import InputError, ModelError
from featurestore.models.base import PaddedModel, Prompt

PLAIN_TEXT = "the cat sat on a mat"
LONGER_TEXT = f"{PLAIN_TEXT} " * 4


def plain_image() -> Image.Image:
    """A square image that is quick to compute, and that any processor takes."""
    return Image.radial_gradient("L").resize((96, 96)).convert("RGB")


def last_states(output: Any) -> torch.Tensor | None:
    """An output's last hidden state, a backbone's last feature map, or what a language model's head reads."""
    if getattr(output, "last_hidden_state", None) is not None:
        return output.last_hidden_state
    if getattr(output, "feature_maps", None):
        return output.feature_maps[-1]
    return output.hidden_states[-1] if hasattr(output, "cache") and output.hidden_states else None


def no_states_error(model: PaddedModel) -> ModelError:
    return ModelError(f"{model.checkpoint.source} gives no last hidden state to pool, only outputs of its own task.")


def checked_states(model: PaddedModel, output: Any, layers: Sequence[int]) -> dict[int | None, torch.Tensor]:
    """An output's last states under None, and those of `layers`, which must have the same positions."""
    last = last_states(output)
    if last is None:
        raise no_states_error(model)
    hidden = getattr(output, "hidden_states", None) or ()
    for layer in layers:
        if layer >= len(hidden) or _positions(hidden[layer]) != _positions(last):
            raise InputError(
                f"{model.checkpoint.source} has no numbered layers with states like its output's. Leave out --layer."
            )
    return {None: last} | {layer: hidden[layer] for layer in layers}


def real_lengths(states: torch.Tensor, prompts: Sequence[Prompt]) -> list[int] | None:
    """Each row's positions; None for all, where a network adds or merges some and so takes no padded batch."""
    lengths = [len(prompt.ids) for prompt in prompts]
    if states.shape[1] == max(lengths):
        return lengths
    if min(lengths) < max(lengths):
        raise RuntimeError("its states don't line up with its tokens")
    return None


@torch.inference_mode()
def steady_output(model: PaddedModel, prompt: Prompt) -> torch.Tensor:
    """The prompt's states, which must come out the same twice."""
    first, second = (model.forward([prompt], []).layers[None][0].float() for _ in range(2))
    if _differ(first, second, model.dtype):
        raise ModelError(
            f"{model.checkpoint.source} gives different vectors for the same input, even in eval mode. "
            "Use a checkpoint without random masking or sampling."
        )
    return first


@torch.inference_mode()
def padding_is_harmless(model: PaddedModel, short: Prompt, long: Prompt) -> bool:
    """Whether a short row keeps its states beside a long one. Convolutions and Fourier mixing read padding."""
    alone = steady_output(model, short)
    if len(alone) != len(short.ids):
        return False
    try:
        beside = model.forward([short, long], []).layers[None][0, : len(alone)].float()
    except RuntimeError:  # it takes no batch of unequal rows
        return False
    # Half precision rounds by more than a small leak would show, so there only attention-only models are trusted.
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.network.modules())
    return len(short.ids) < len(long.ids) and not convolves and not _differ(alone, beside, model.dtype)


def length_key(config: Any, prompt: Prompt, may_pad: bool) -> Hashable:
    """A batch key: a row's length where padding isn't safe, or else its side of LongRoPE's threshold.

    LongRoPE picks its frequencies from the batch's longest row.
    """
    if not may_pad:
        return len(prompt.ids)
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and len(prompt.ids) > rope["original_max_position_embeddings"]


def _positions(states: torch.Tensor) -> torch.Size:
    return states.shape if states.ndim == 4 else states.shape[:-1]


def _differ(one: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool((one - other).norm() > (2e-5 if dtype == torch.float32 else 3e-2) * one.norm())
