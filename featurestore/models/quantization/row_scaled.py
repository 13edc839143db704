"""8-bit linear layers with one scale per output channel and one per token, so no row affects its batch mates."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from featurestore.util.runtimes.torch_compat import fp8_product, int8_pairs_saturate, int8_product

FORMATS = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
LEAST_PEAK = 1e-12  # so that a row of zeros has a scale
ALIGNMENT = 16  # what CUDA's 8-bit products need of both widths
FEWEST_ROWS = 32  # and its int8 product needs more than 16 rows


def quantize_rows(rows: torch.Tensor, precision: str) -> tuple[torch.Tensor, torch.Tensor]:
    """8-bit codes for a matrix, and a scale for each of its rows."""
    return _coded(rows, rows.abs().amax(-1, keepdim=True), precision)


def quantize_weight(weight: torch.Tensor, precision: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A linear layer's 8-bit codes, and a row of scales, one for each output.

    Where the CPU adds neighbouring products in 16 bits, the scales are a little coarser, so that no two neighbouring
    codes add up to more than 128. Times a byte, that never saturates.
    """
    peaks = weight.abs().amax(-1, keepdim=True).float()
    if precision == "int8" and weight.is_cpu and int8_pairs_saturate():
        pairs = weight[:, 0::2].float() + weight[:, 1::2]
        peaks = peaks.maximum(pairs.abs().amax(-1, keepdim=True))
    codes, scales = _coded(weight, peaks, precision)
    return codes, scales.T.contiguous()


def _coded(rows: torch.Tensor, peaks: torch.Tensor, precision: str) -> tuple[torch.Tensor, torch.Tensor]:
    dtype, largest = FORMATS[precision]
    scales = peaks.float().clamp(min=LEAST_PEAK) / largest
    scaled = rows / scales
    return (scaled.round_() if precision == "int8" else scaled).to(dtype), scales


class RowScaledLinear(torch.nn.Module):
    """A linear layer that quantizes each token's activations, and multiplies in 8 bits."""

    weight: torch.Tensor
    scales: torch.Tensor

    def __init__(self, linear: torch.nn.Linear, precision: str) -> None:
        super().__init__()
        weight, scales = quantize_weight(linear.weight.detach(), precision)
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales)
        self.bias = linear.bias
        self.precision = precision
        self.in_features = linear.in_features
        self.out_features = linear.out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        count = rows.shape[0]
        if count < FEWEST_ROWS:
            rows = F.pad(rows, (0, 0, 0, FEWEST_ROWS - count))
        codes, scales = quantize_rows(rows, self.precision)
        if self.precision == "fp8":
            out = fp8_product(codes, self.weight.T, scales, self.scales, x.dtype)
        else:
            out = int8_product(codes, self.weight.T).float().mul_(scales).mul_(self.scales).to(x.dtype)
        out = out[:count].view(*x.shape[:-1], -1)
        return out if self.bias is None else out + self.bias


def quantize_linears(module: torch.nn.Module, precision: str, unquantized: Sequence[str]) -> None:
    """Replace a module's linear layers by 8-bit ones, except within the modules named in `unquantized`."""
    for name, child in module.named_children():
        if name in (*unquantized, "lm_head"):
            continue
        if type(child) is not torch.nn.Linear:
            quantize_linears(child, precision, unquantized)
        elif child.in_features % ALIGNMENT == child.out_features % ALIGNMENT == 0:
            setattr(module, name, RowScaledLinear(child, precision))
