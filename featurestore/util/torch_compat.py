"""Every call to a private part of torch. Each is behind a check, and falls back on the public API.

The private forms are here for their speed. A release of torch that drops one makes fstore slower, and no less right.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

CpuFeature = Literal["avx512_bf16", "avx512_vnni", "amx_tile"]
Activation = Literal["none", "gelu", "gelu_tanh", "silu"]

# Found once, so that compiled layers see constants.
HAS_INT8_PRODUCT = hasattr(torch, "_int_mm")
HAS_SCALED_PRODUCT = hasattr(torch, "_scaled_mm")
HAS_FUSED_ADAM = hasattr(torch, "_fused_adam_")
HAS_FLASH_ATTENTION = hasattr(torch.ops.aten, "_flash_attention_forward")
HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(
    hasattr(torch.ops.mkldnn, name)
    for name in ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_fp16_supported")
)

_OLD_CPU_QUERIES = {
    "avx512_bf16": "_is_avx512_bf16_supported",
    "avx512_vnni": "_is_vnni_supported",
    "amx_tile": "_is_amx_tile_supported",
}
_ONEDNN_ACTIVATIONS = {
    "none": ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}


def cpu_has(feature: CpuFeature) -> bool:
    """Whether the processor has an instruction set."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature, False))
    query = getattr(torch.cpu, _OLD_CPU_QUERIES[feature], None)
    return query is not None and query()


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` of two int8 matrices, exactly, as int32."""
    if HAS_INT8_PRODUCT:
        return torch._int_mm(left, right)
    return (left.double() @ right.double()).int()


def fp8_product(left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right` of two fp8 matrices, scaled by a column of `row_scales` and a row of `column_scales`."""
    if HAS_SCALED_PRODUCT:
        return torch._scaled_mm(left, right, row_scales, column_scales, out_dtype=dtype, use_fast_accum=True)
    return (left.float() @ right.float() * row_scales * column_scales).to(dtype)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Tensor:
    """A linear layer and its activation in one oneDNN kernel. `weight` must be contiguous, or from `onednn_weight`."""
    if HAS_ONEDNN and input.is_cpu:
        name, variant = _ONEDNN_ACTIVATIONS[activation]
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, name, [], variant)
    output = F.linear(input, weight, bias)
    if activation == "none":
        return output
    if activation == "silu":
        return F.silu(output)
    return F.gelu(output, approximate="tanh" if activation == "gelu_tanh" else "none")


def onednn_weight(weight: Tensor) -> Tensor:
    """A linear layer's weight in oneDNN's own layout. `to_dense` turns it back."""
    return torch.ops.mkldnn._reorder_linear_weight(weight) if HAS_ONEDNN else weight


def onednn_has_fp16() -> bool:
    """Whether oneDNN computes in float16 on this processor."""
    return HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    longest: int,
    *,
    causal: bool,
    scale: float,
    window: int | None,
) -> Tensor:
    """Flash attention over sequences that lie end to end, as (tokens, heads, size).

    Without HAS_FLASH_ATTENTION, callers use SDPA on batches of similar length. torch's public `varlen_attn` is no
    substitute: on an H100 it may pick cuDNN, which plans anew for each shape.
    """
    left = window - 1 if window else None
    right = 0 if window and causal else left
    return torch.ops.aten._flash_attention_forward(
        query, key, value, query_offsets, key_offsets, longest, longest, 0.0, causal, False,
        scale=scale, window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip


def adam_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    steps: Sequence[Tensor],
    **settings: Any,
) -> None:
    """Update weights and moments in place by one step of Adam. `steps` count this step already, and stay as they are.

    `settings` are lr, beta1, beta2, weight_decay, eps, amsgrad and maximize.
    """
    if HAS_FUSED_ADAM:
        torch._fused_adam_(weights, gradients, means, squares, [], steps, **settings)  # type: ignore[call-overload]
        return
    from torch.optim.adam import adam

    earlier = [step - 1 for step in steps]
    adam(list(weights), list(gradients), list(means), list(squares), [], earlier, **settings)


def strict_compiler(variants: int) -> AbstractContextManager[Any]:
    """Within it, the compiler makes up to `variants` of a function, and raises its errors. Else its defaults hold."""
    config: Any = getattr(getattr(torch, "_dynamo", None), "config", None)
    if hasattr(config, "recompile_limit") and hasattr(config, "suppress_errors"):
        return config.patch(recompile_limit=variants, suppress_errors=False)
    return nullcontext()


def assume(condition: bool) -> None:
    """Tell the exporter a fact about symbolic shapes. Without the hint, it takes the fact from its example."""
    if hasattr(torch, "_check"):
        torch._check(condition)
