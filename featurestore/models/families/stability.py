"""Checks for models that no test of ours covers: a row's vector may depend on neither chance nor its batch mates."""

from collections.abc import Hashable
from typing import Any

import torch
from PIL import Image

from featurestore.errors import ModelError
from featurestore.models.base import PaddedModel, Prompt

PLAIN_TEXT = "the cat sat on a mat"


def plain_image() -> Image.Image:
    """A square image of an ordinary size, which any processor takes."""
    return Image.radial_gradient("L").convert("RGB")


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
def padding_is_harmless(model: PaddedModel) -> bool:
    """Whether a short row keeps its states beside a long one. Convolutions and Fourier mixing read padding."""
    short, long = model.prompts([["a"], [f"{PLAIN_TEXT} " * 4]])
    alone = steady_output(model, short)
    beside = model.forward([short, long], []).layers[None][0, : len(alone)].float()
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


def _differ(one: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool((one - other).norm() > (2e-5 if dtype == torch.float32 else 3e-2) * one.norm())
