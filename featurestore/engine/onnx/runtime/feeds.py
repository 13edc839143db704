"""A batch of prompts as the tensors that a graph takes."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from featurestore.engine.onnx.runtime.arrays import text_arrays
from featurestore.models.base import Prompt, Tensors, joined

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
IMAGE_INPUTS = ("pixel_values",)
DTYPES = {"fp32": torch.float32, "int8": torch.float32, "fp16": torch.float16}


def feed(model: Any, prompts: Sequence[Prompt], names: Collection[str]) -> Tensors:
    """The named inputs, padded on the right, on the model's device."""
    if prompts[0].pictures:
        return joined([prompt.pictures[0].pixels for prompt in prompts], model.device)
    arrays = text_arrays(prompts, model.prompter.tokenizer.pad_token_id or 0, getattr(model, "first_position", 0))
    return {name: torch.from_numpy(arrays[name]).to(model.device, non_blocking=True) for name in names}
