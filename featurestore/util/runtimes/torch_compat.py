"""Every call to a private part of torch. Each is behind a check, and falls back on the public API.

The private forms are here for their speed. A release of torch that drops one makes fstore slower, and no less right.
"""

import ctypes
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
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
    for name in (
        "_linear_pointwise",
        "_reorder_linear_weight",
        "_is_mkldnn_fp16_supported",
        "_is_mkldnn_bf16_supported",
    )
)
HAS_ONEDNN_INT8 = HAS_ONEDNN and all(
    hasattr(torch.ops.onednn, name) for name in ("qlinear_pointwise", "qlinear_prepack")
)
IS_X86 = platform.machine() in ("x86_64", "AMD64")
BYTE_ZERO = 128  # the unsigned byte that stands for 0

_OPENMP = ctypes.CDLL(torch._C.__file__)  # look-ups go on to the libraries that torch is linked with
HAS_THREAD_TEAM = hasattr(_OPENMP, "GOMP_parallel")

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


@cache
def cpu_has(feature: CpuFeature) -> bool:
    """Whether the processor has an extension of AVX-512, and neither ATen nor oneDNN has been limited to less."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if HAS_ONEDNN and not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # it says so of any AVX-512
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature, False))
    query = getattr(torch.cpu, _OLD_CPU_QUERIES[feature], None)
    return query is not None and query()


def on_all_threads(task: Callable[[int, int], None]) -> None:
    """Run `task(share, shares)` on each of this thread's own team, as torch runs its operators.

    The team spins between two operators, so threads of another pool would have to fight it for the cores.
    """
    if not HAS_THREAD_TEAM or torch.get_num_threads() == 1:
        return task(0, 1)
    errors: list[BaseException] = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run(_: int) -> None:
        try:
            task(_OPENMP.omp_get_thread_num(), _OPENMP.omp_get_num_threads())
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    _OPENMP.GOMP_parallel(run, None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return None


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` of two int8 matrices, as int32. Without a kernel for it, sums past 2²⁴ are rounded as floats."""
    # On any other CPU, torch's product is a plain loop, twenty times slower than float32.
    if HAS_INT8_PRODUCT and (not left.is_cpu or cpu_has("avx512_vnni")):
        return torch._int_mm(left, right)
    return (left.float() @ right.float()).int()


def onednn_int8_weight(codes: Tensor) -> Tensor:
    """A linear layer's int8 weight in oneDNN's own layout. `to_dense` turns it back, transposed."""
    return torch.ops.onednn.qlinear_prepack(codes, None)


def onednn_int8_product(levels: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Unsigned bytes around BYTE_ZERO times an `onednn_int8_weight`, with a scale for each output.

    It needs HAS_ONEDNN_INT8. Signed bytes would reach oneDNN's reference kernel, which is thousands of times slower.
    """
    zeros = torch.zeros(len(scales), dtype=torch.int32)
    return torch.ops.onednn.qlinear_pointwise(
        levels, 1.0, BYTE_ZERO, weight, scales, zeros, None, 1.0, 0, dtype, "none", [], ""
    )


@cache
def int8_pairs_saturate() -> bool:
    """Whether oneDNN adds each two neighbouring products of bytes in 16 bits, as it does on x86 without VNNI."""
    if not (IS_X86 and HAS_ONEDNN_INT8):
        return False
    weight = onednn_int8_weight(torch.full((64, 64), 127, dtype=torch.int8, device="cpu"))
    levels = torch.full((32, 64), BYTE_ZERO + 127, dtype=torch.uint8, device="cpu")
    scales = torch.ones(64, dtype=torch.float32, device="cpu")
    return bool((onednn_int8_product(levels, weight, scales) != 64 * 127 * 127).any())


def fp8_product(left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`left @ right` of two fp8 matrices, scaled by a column of `row_scales` and a row of `column_scales`."""
    if HAS_SCALED_PRODUCT:
        return torch._scaled_mm(left, right, row_scales, column_scales, out_dtype=dtype, use_fast_accum=True)
    return (left.float() @ right.float() * row_scales * column_scales).to(dtype)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Tensor:
    """A linear layer and its activation on oneDNN. `weight` must be contiguous, or from `onednn_weight`."""
    if HAS_ONEDNN and input.is_cpu:
        name, variant = _ONEDNN_ACTIVATIONS[activation]
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, name, [], variant)
    return activate(F.linear(input, weight, bias), activation)


def activate(output: Tensor, activation: Activation) -> Tensor:
    """Apply an activation in place."""
    if activation == "none":
        return output
    if activation == "silu":
        return F.silu(output, inplace=True)
    return torch.ops.aten.gelu_(output, approximate="tanh" if activation == "gelu_tanh" else "none")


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
