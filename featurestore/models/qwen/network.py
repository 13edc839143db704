"""Qwen2's decoder, with the two things that the original adds for rows longer than it was trained on."""

import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import Qwen2ForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention, apply_rotary_pos_emb, eager_attention_forward

from featurestore.models.qwen.gptq import pack_linears
from featurestore.models.qwen.vision import Visual

# The alpha of the prompts in hand. Their answers must keep it, and reading it from the positions would stall a card.
NTK_ALPHA: ContextVar[int | None] = ContextVar("ntk_alpha", default=None)


def ntk_alpha(config: Any, length: int) -> int:
    """The rotary scale of a row: 1 up to the trained length, 3 up to twice that, 7 up to four times, and so on."""
    doublings = ((length - 1) // config.seq_length).bit_length() if config.use_dynamic_ntk else 0
    return 2 ** (doublings + 1) - 1


class NtkRotaryEmbedding(nn.Module):
    """Rotary embeddings whose base follows the longest row, so the rows of a batch must have one `ntk_alpha`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        size = self.config.hidden_size // self.config.num_attention_heads
        alpha = NTK_ALPHA.get() or ntk_alpha(self.config, int(position_ids.max()) + 1)
        base = self.config.rope_parameters["rope_theta"] * alpha ** (size / (size - 2))
        frequencies = 1.0 / base ** (torch.arange(0, size, 2, device=x.device).float() / size)
        angles = (position_ids[..., None].float() * frequencies).tile(2)
        return angles.cos(), angles.sin()  # in float32, in which the original rotates


class LognAttention(Qwen2Attention):
    """Attention whose queries, past the trained length, grow with the logarithm of their position."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        attention_mask: torch.Tensor | None,
        position_ids: torch.Tensor,
        cache: Any = None,
        **options: Any,
    ) -> tuple[torch.Tensor, Any]:
        query, key, value = (
            project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if self.config.use_logn_attn:
            growth = (position_ids + 1).float().log() / math.log(self.config.seq_length)
            query = query * growth.clamp(min=1)[:, None, :, None]
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=options)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        output, weights = attend(self, query, key, value, attention_mask, scaling=self.scaling, **options)
        return self.o_proj(output.flatten(2)), weights


class QwenNetwork(Qwen2ForCausalLM):
    """The whole network: the decoder `model`, Qwen-VL's `visual`, and `lm_head` if the config asks for it."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model.rotary_emb = NtkRotaryEmbedding(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = LognAttention(config, index)
        if config.gptq_group_size:
            pack_linears(self.model.layers, config.gptq_group_size)
        if config.visual:
            self.visual = Visual(config.visual)
        if not config.with_head:
            self.lm_head = None
