"""Normalization layers in one pass."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from featurestore.engine.torch.kernels.fused import tokenwise
from featurestore.engine.torch.kernels.fused.vectors import LANES
from featurestore.util.switches import swap

# These multiply by their weight. Gemma's multiply by one more than it.
RMS_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}


class NormKernel:
    """Takes the place of a normalization layer's `forward`, and gives what the products after it take."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._centre = isinstance(layer, nn.LayerNorm)
        self._epsilon = layer.eps if self._centre else layer.variance_epsilon
        self._weight = layer.weight.detach().float()
        bias = getattr(layer, "bias", None)
        self._bias = torch.zeros_like(self._weight) if bias is None else bias.detach().float()
        self._dtype = dtype

    def __call__(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        output = tokenwise.normalize(rows, self._weight, self._bias, self._epsilon, self._centre, self._dtype)
        return output.view(input.shape)


def use_norm_kernel(module: Any, dtype: torch.dtype, undo: ExitStack) -> None:
    """If the module is a normalization layer that has a kernel, run it on that until `undo` closes."""
    known = type(module) is nn.LayerNorm or type(module).__name__ in RMS_NORMS
    if known and module.weight is not None and module.weight.ndim == 1 and len(module.weight) % LANES == 0:
        swap(undo, module, "forward", NormKernel(module, dtype))
