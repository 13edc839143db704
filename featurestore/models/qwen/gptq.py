"""A linear layer that keeps GPTQ's 4-bit codes in memory, and unpacks them for each product."""

import math

import torch
import torch.nn.functional as F
from torch import nn

PER_WORD = 8  # 4-bit codes in an int32


class GptqLinear(nn.Module):
    def __init__(self, linear: nn.Linear, group_size: int) -> None:
        super().__init__()
        inputs = linear.in_features
        outputs = linear.out_features
        self.in_features = inputs
        self.out_features = outputs
        groups = math.ceil(inputs / group_size)
        self.qweight = nn.Buffer(torch.empty(inputs // PER_WORD, outputs, dtype=torch.int32))
        self.qzeros = nn.Buffer(torch.empty(groups, outputs // PER_WORD, dtype=torch.int32))
        self.scales = nn.Buffer(torch.empty(groups, outputs, dtype=torch.float16))
        self.g_idx = nn.Buffer(torch.empty(inputs, dtype=torch.int32))
        self.bias = linear.bias

    def unpacked(self) -> torch.Tensor:
        """The weight as (inputs, outputs), rounded to float16 as GPTQ's own kernels round it."""
        codes = _nibbles(self.qweight).transpose(1, 2).flatten(0, 1)
        zeros = _nibbles(self.qzeros).flatten(1) + 1  # they are stored one too low
        return self.scales[self.g_idx] * (codes - zeros[self.g_idx])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.unpacked().to(x.dtype).T, self.bias)


def pack_linears(module: nn.Module, group_size: int) -> None:
    """Replace a module's linear layers by empty GPTQ ones, for the checkpoint to fill."""
    for name, child in list(module.named_modules()):
        if isinstance(child, nn.Linear):
            module.set_submodule(name, GptqLinear(child, group_size))


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Each word's codes along a new last axis, lowest bits first."""
    octets = words.view(torch.int8)
    return torch.stack([octets & 15, (octets >> 4) & 15], -1).view(*words.shape, PER_WORD)
