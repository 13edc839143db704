"""What happens to each token alone, around a matrix product. Widths must be multiples of 16."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featurestore.engine.torch.kernels.fused.launching import FusedKernel, inlined, kernel_dtype, readable
from featurestore.engine.torch.kernels.fused.vectors import (
    LANES,
    LARGEST_POWER,
    exp2,
    full,
    if_less,
    larger_magnitude,
    largest,
    load,
    polynomial,
    store,
    total,
)
from featurestore.models.quantization.row_scaled import LEAST_PEAK
from featurestore.util.runtimes.torch_compat import BYTE_ZERO, Activation

# Each activation is x · sigmoid(x · p(x²)), and these are p's coefficients. GELU's are fitted, to within 1e-7.
_TANH_SLOPE = math.sqrt(8 / math.pi)
_LOGITS = {
    "silu": [1.0],
    "gelu_tanh": [_TANH_SLOPE, 0.044715 * _TANH_SLOPE],
    "gelu": [1.59576843, 7.26685687e-2, -6.6261301e-5, -1.10479893e-4, 7.93815539e-6, -2.66888494e-7, 3.61112593e-9],
}
_POWERS = {name: tuple(np.float32(-math.log2(math.e) * term) for term in terms) for name, terms in _LOGITS.items()}
_NOTHING = torch.empty(0, dtype=torch.float32, device="cpu")


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's int8 codes as unsigned bytes, and its scale."""
    levels = torch.empty(rows.shape, dtype=torch.uint8)
    scales = torch.empty(len(rows), dtype=torch.float32)
    _quantize(levels, scales, readable(rows), work=rows.numel())
    return levels, scales


def finish(products: Tensor, activation: Activation, scales: Tensor | None = None, bias: Tensor | None = None) -> None:
    """Scale each row, add the bias and apply the activation, in place."""
    extras = [_NOTHING if each is None else each for each in (scales, bias)]
    _finish(products, *extras, _POWERS.get(activation), work=products.numel())


def normalize(rows: Tensor, weight: Tensor, bias: Tensor, epsilon: float, centre: bool, dtype: torch.dtype) -> Tensor:
    """Layer normalization; or without `centre`, by the root mean square. The weight and bias are in float32."""
    rows = readable(rows)
    output = torch.empty(rows.shape, dtype=kernel_dtype(dtype))
    _normalize(output, rows, weight, bias, epsilon, centre, work=rows.numel())
    return output.to(dtype)


@inlined
def _own(count: int, share: int, shares: int) -> range:
    return range(count * share // shares, count * (share + 1) // shares)


@FusedKernel
def _quantize(levels: Any, scales: Any, rows: Any, share: int, shares: int) -> None:
    for row in _own(len(rows), share, shares):
        peaks = full(LEAST_PEAK)
        for column in range(0, rows.shape[1], LANES):
            peaks = larger_magnitude(peaks, load(rows, (row, column)))
        scales[row] = largest(peaks) / 127
        inverse = full(1 / scales[row])
        for column in range(0, rows.shape[1], LANES):
            store(levels, (row, column), load(rows, (row, column)) * inverse + (BYTE_ZERO + 0.5))


@FusedKernel
def _finish(products: Any, scales: Any, bias: Any, powers: Any, share: int, shares: int) -> None:
    for row in _own(len(products), share, shares):
        scale = full(scales[row] if len(scales) else 1)
        for column in range(0, products.shape[1], LANES):
            values = load(products, (row, column)) * scale
            if len(bias):
                values = values + load(bias, (column,))
            if powers is not None:
                power = values * polynomial(powers, values * values)
                values = values * if_less(LARGEST_POWER, power, 0, 1 / (1 + exp2(power)))
            store(products, (row, column), values)


@FusedKernel
def _normalize(
    output: Any, rows: Any, weight: Any, bias: Any, epsilon: float, centre: bool, share: int, shares: int
) -> None:
    width = rows.shape[1]
    for row in _own(len(rows), share, shares):
        sums = full(0)
        for column in range(0, width if centre else 0, LANES):
            sums = sums + load(rows, (row, column))
        mean = full(total(sums) / width)
        squares = full(0)
        for column in range(0, width, LANES):
            centred = load(rows, (row, column)) - mean
            squares = squares + centred * centred
        shrink = full(1 / math.sqrt(total(squares) / width + epsilon))
        for column in range(0, width, LANES):
            standard = (load(rows, (row, column)) - mean) * shrink
            store(output, (row, column), standard * load(weight, (column,)) + load(bias, (column,)))
