"""A batch of prompts as the tensors that a graph takes."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from featurestore.models.base import Prompt, Tensors, joined

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
IMAGE_INPUTS = ("pixel_values",)
LENGTHS = "lengths"  # the positions that pooling covers, which for SigLIP are fewer than it attends to
DTYPES = {"fp32": torch.float32, "int8": torch.float32, "fp16": torch.float16}


def feed(model: Any, prompts: Sequence[Prompt], names: Collection[str]) -> Tensors:
    """The named inputs, padded on the right, on the model's device."""
    if prompts[0].pictures:
        return joined([prompt.pictures[0].pixels for prompt in prompts], model.device)
    sizes = np.array([len(prompt.ids) for prompt in prompts])
    positions = np.tile(np.arange(sizes.max()), (len(prompts), 1))
    real = positions < sizes[:, None]
    ids = np.full(real.shape, model.prompter.tokenizer.pad_token_id or 0)
    ids[real] = np.concatenate([prompt.ids for prompt in prompts])
    arrays = {
        "input_ids": ids,
        "attention_mask": real.astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": positions + getattr(model, "first_position", 0),
        LENGTHS: np.array([prompt.extras.get("length", len(prompt.ids)) for prompt in prompts]),
    }
    return {name: torch.from_numpy(arrays[name]).to(model.device, non_blocking=True) for name in names}
