"""Attention over one rectangular batch, by the faster kernel for the device."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from featurestore.util.runtimes import torch_compat

DENSE = "fstore_dense"
SCORES_AT_ONCE = 1 << 19  # so that they stay in a core's cache


@cache
def products_beat_sdpa() -> bool:
    """Without AMX, torch's fused CPU attention doesn't use the bf16 instructions that its matrix products do."""
    return torch_compat.cpu_has("avx512_bf16") and not torch_compat.cpu_has("amx_tile")


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """Attention on (rows, heads, tokens, size), with an additive mask. Keys and values may have fewer heads."""
    if not _by_products(query):
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)
    rows, heads, count, size = query.shape
    groups, keys = key.shape[1:3]
    query = (query * scale).reshape(rows, groups, -1, size)
    # Otherwise the products would copy them, more slowly.
    key = key.contiguous()
    value = value.contiguous()
    step = max(1, SCORES_AT_ONCE // (rows * query.shape[2] * keys))
    outputs = []
    for some_queries, some_keys, some_values in zip(*(x.split(step, 1) for x in (query, key, value)), strict=True):
        scores = some_queries @ some_keys.mT
        if mask is not None:
            scores.view(rows, -1, count, keys).add_(mask)
        # On short rows, bf16's softmax is several times slower than float32's.
        weights = scores.float().softmax(-1).to(scores.dtype) if keys < 128 else torch.softmax(scores, -1, out=scores)
        outputs.append(weights @ some_values)
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)).view(rows, heads, count, size)


def dense_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """transformers' SDPA attention, but through `attend` for the unmasked layers of image towers."""
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    if mask is not None or causal or not _by_products(query):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return attend(query, key, value, None, options.get("scaling") or query.shape[-1] ** -0.5).transpose(1, 2), None


def _by_products(query: torch.Tensor) -> bool:
    return query.device.type == "cpu" and query.dtype == torch.bfloat16 and products_beat_sdpa()


AttentionInterface.register(DENSE, dense_attention)
AttentionMaskInterface.register(DENSE, sdpa_mask)
