"""Qwen's published tensors under our network's names. Files are mapped, so a tensor is read only when it is used."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from featurestore.errors import ModelError
from featurestore.models.checkpoint import Checkpoint

BLOCK = r"transformer\.h\.(\d+)\."
TOWER_BLOCK = r"transformer\.visual\.transformer\.resblocks\.(\d+)\."
LAYER = r"model.layers.\1."
TOWER_LAYER = r"visual.layers.\1."
# The first pattern that fits applies. A * stands for q, k and v, which the checkpoint keeps in one tensor.
RENAMINGS = {
    r"transformer\.wte": "model.embed_tokens",
    r"transformer\.ln_f": "model.norm",
    BLOCK + "ln_1": LAYER + "input_layernorm",
    BLOCK + "ln_2": LAYER + "post_attention_layernorm",
    BLOCK + "attn.c_attn": LAYER + "self_attn.*_proj",
    BLOCK + "attn.c_proj": LAYER + "self_attn.o_proj",
    BLOCK + "mlp.w1": LAYER + "mlp.up_proj",
    BLOCK + "mlp.w2": LAYER + "mlp.gate_proj",
    BLOCK + "mlp.c_proj": LAYER + "mlp.down_proj",
    TOWER_BLOCK + "ln_": TOWER_LAYER + "layer_norm",
    TOWER_BLOCK + "attn.in_proj": TOWER_LAYER + "self_attn.*_proj",
    TOWER_BLOCK + "attn.out_proj": TOWER_LAYER + "self_attn.out_proj",
    TOWER_BLOCK + "mlp.c_fc": TOWER_LAYER + "mlp.fc1",
    TOWER_BLOCK + "mlp.c_proj": TOWER_LAYER + "mlp.fc2",
    r"transformer\.visual": "visual",
    "": "model.",  # so that a stray tensor is reported as unused, not taken for a task's head
}
# GPTQ's packer gives every layer a bias, of zeros where it had none.
FILLER_BIAS = re.compile(BLOCK + r"(attn\.c_proj|mlp\.\w+)\.bias")
RECOMPUTED = ".rotary_emb.inv_freq"


def read_tensors(checkpoint: Checkpoint, config: Any) -> dict[str, torch.Tensor]:
    """Every tensor of the checkpoint that the network needs, under the network's name for it."""
    tensors = {}
    for file in checkpoint.weight_files():
        for name, tensor in _shard(file).items():
            if name == "lm_head.weight":
                tensors[name] = tensor
            elif not (name.endswith(RECOMPUTED) or (FILLER_BIAS.fullmatch(name) and not tensor.any())):
                tensors.update(_converted(name, tensor, config))
    return tensors


def _shard(file: Path) -> dict[str, torch.Tensor]:
    if file.suffix == ".safetensors":
        return load_file(file)
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ModelError(f"{file} holds more than tensors, and could run code. Fetch it again.") from error


def _converted(name: str, tensor: torch.Tensor, config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A published tensor under its new name, or as three if it holds q, k and v."""
    pattern = next(pattern for pattern in RENAMINGS if re.match(pattern, name))
    name = re.sub(pattern, RENAMINGS[pattern], name, count=1)
    if "*" not in name:
        yield name, tensor
        return
    for letter, third in zip("qkv", _thirds(name, tensor, config), strict=True):
        yield name.replace("*", letter), third.contiguous()


def _thirds(name: str, tensor: torch.Tensor, config: Any) -> list[torch.Tensor]:
    """Split a fused tensor into those of q, k and v."""
    if name.startswith("visual."):  # the tower interleaves them by head
        return [third.flatten(0, 1) for third in tensor.unflatten(0, (config.visual["heads"], 3, -1)).unbind(1)]
    if name.endswith(".g_idx"):
        return [tensor] * 3
    # GPTQ's tensors have the outputs on their last axis.
    return list(tensor.chunk(3, dim=0 if name.endswith(".weight") else -1))
