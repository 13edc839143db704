"""Qwen-VL's image side: a CLIP-like tower, and a resampler that turns its patches into a fixed number of vectors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPEncoderLayer

EPSILON = 1e-6
TOWER_POSITIONS = 256
RESAMPLER_HEAD = 128


def slot_count(visual: dict[str, Any]) -> int:
    """How many positions an image takes in a prompt."""
    return visual.get("n_queries", 256)


def stretched(table: torch.Tensor, count: int) -> torch.Tensor:
    """A square grid of position vectors, interpolated to `count` places."""
    grid = table.float().T.unflatten(1, (math.isqrt(len(table)), -1))
    grid = F.interpolate(grid[None], size=math.isqrt(count), mode="bicubic", align_corners=False)
    return grid[0].flatten(1).T.to(table.dtype)


class Resampler(nn.Module):
    """Learned queries that attend to an image's patches, and give one vector for each slot."""

    def __init__(self, slots: int, patch_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(slots, width))
        self.pos_embed = nn.Parameter(torch.empty(slots, width))
        self.kv_proj = nn.Linear(patch_width, width, bias=False)
        self.ln_q = nn.LayerNorm(width, EPSILON)
        self.ln_kv = nn.LayerNorm(width, EPSILON)
        self.attn = nn.MultiheadAttention(width, width // RESAMPLER_HEAD)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        # Positions first and contiguous, or torch's matmul goes through a frozen weight once for every position.
        values = self.ln_kv(self.kv_proj(patches)).transpose(0, 1).contiguous()
        keys = values + stretched(self.pos_embed, len(values))[:, None]
        queries = (self.ln_q(self.query) + self.pos_embed)[:, None].repeat(1, len(patches), 1)
        return self.attn(queries, keys, values, need_weights=False)[0].transpose(0, 1)


class Visual(nn.Module):
    def __init__(self, visual: dict[str, Any]) -> None:
        super().__init__()
        width = visual["width"]
        output = visual["output_dim"]
        patch = visual["patch_size"]
        layer = CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=int(width * visual["mlp_ratio"]),
            num_attention_heads=visual["heads"],
            hidden_act="gelu",
            layer_norm_eps=EPSILON,
            attn_implementation="sdpa",
        )
        self.conv1 = nn.Conv2d(3, width, patch, stride=patch, bias=False)
        self.positional_embedding = nn.Parameter(torch.empty(TOWER_POSITIONS, width))
        self.ln_pre = nn.LayerNorm(width, EPSILON)
        self.layers = nn.ModuleList(CLIPEncoderLayer(layer) for _ in range(visual["layers"]))
        self.attn_pool = Resampler(slot_count(visual), width, output)
        self.ln_post = nn.LayerNorm(output, EPSILON)
        self.proj = nn.Parameter(torch.empty(output, output))

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        patches = self.conv1(pixel_values).flatten(2).transpose(1, 2)
        patches = self.ln_pre(patches + stretched(self.positional_embedding, patches.shape[1]))
        for layer in self.layers:
            patches = layer(patches, None)
        return self.ln_post(self.attn_pool(patches)) @ self.proj
