"""Linear layers on oneDNN, one for each way in which weights are kept. Each applies the activation that follows it."""

import threading
import weakref
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from featurestore.engine.torch.kernels.fused import tokenwise
from featurestore.engine.torch.kernels.fused.launching import kernel_dtype
from featurestore.engine.torch.kernels.fused.vectors import LANES
from featurestore.models.precision import cpu_lacks
from featurestore.models.quantization.nf4 import dequantized, is_nf4, rearranges_weights
from featurestore.models.quantization.row_scaled import RowScaledLinear
from featurestore.util.runtimes import torch_compat
from featurestore.util.runtimes.torch_compat import Activation
from featurestore.util.switches import swap

FEWEST_WIDENED_ROWS = 16  # fewer don't repay copying the weight
_latest = threading.local()  # each stream's last input to an int8 layer, and its bytes


class Kernel(ABC):
    """Takes the place of a linear layer's `forward`."""

    activation: Activation = "none"

    def __init__(self, layer: Any) -> None:
        self.layer: Any = weakref.proxy(layer)  # a cycle would keep a dropped model in memory

    @abstractmethod
    def __call__(self, input: Tensor) -> Tensor:
        """The layer's output, after its activation."""

    def _multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Without AVX-512, an activation takes several times longer inside oneDNN's kernel than after it.
        follows = torch.backends.cpu.get_cpu_capability() != "AVX512" and input.dtype == torch.float32
        if self.activation == "none" or not follows or self.layer.out_features % LANES:
            return torch_compat.onednn_linear(input, weight, bias, self.activation)
        output = torch_compat.onednn_linear(input, weight, bias)
        tokenwise.finish(output.view(-1, output.shape[-1]), self.activation)
        return output


class FloatKernel(Kernel):
    """For a precision that the processor has."""

    def __call__(self, input: Tensor) -> Tensor:
        return self._multiply(input, self.layer.weight, self.layer.bias)

    def rearrange(self, undo: ExitStack) -> None:
        """Put the weight in oneDNN's own layout, until `undo` closes."""
        self._replace(torch_compat.onednn_weight(self.layer.weight))
        undo.callback(lambda: self._replace(self.layer.weight.to_dense()))

    def _replace(self, weight: Tensor) -> None:
        self.layer.weight = nn.Parameter(weight, requires_grad=False)


class WidenedKernel(Kernel):
    """Multiplies in float32, for weights that must stay in a half precision that the processor lacks."""

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        if input.numel() < FEWEST_WIDENED_ROWS * layer.in_features:
            return torch_compat.activate(nn.functional.linear(input, layer.weight, layer.bias), self.activation)
        bias = None if layer.bias is None else layer.bias.float()
        return self._multiply(input.float(), layer.weight.float(), bias).to(input.dtype)


class Nf4Kernel(Kernel):
    """Expands a 4-bit weight for each batch, unless it is told to keep the result."""

    _expanded: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        dtype = torch.float32 if cpu_lacks(input.dtype) else input.dtype
        bias = None if self.layer.bias is None else self.layer.bias.to(dtype)
        kept = self._expanded is not None and self._expanded.dtype == dtype
        weight: Any = self._expanded if kept else dequantized(self.layer).to(dtype)
        return self._multiply(input.to(dtype), weight, bias).to(input.dtype)

    def keep_expanded(self, dtype: torch.dtype) -> None:
        if not cpu_lacks(dtype):
            self._expanded = torch_compat.onednn_weight(dequantized(self.layer).to(dtype))


class Int8Kernel(Kernel):
    """Multiplies bytes. oneDNN applies the outputs' scales, but takes none for each token, so the rest follows it."""

    shares_bytes = False  # safe only where nothing changes a tensor in place between two layers that take it

    def __init__(self, layer: RowScaledLinear, undo: ExitStack) -> None:
        super().__init__(layer)
        self._scales = layer.scales.flatten().float()
        self._bias = None if layer.bias is None else layer.bias.float()
        layer.weight = torch_compat.onednn_int8_weight(layer.weight)
        undo.callback(lambda: setattr(layer, "weight", layer.weight.to_dense().T.contiguous()))

    def __call__(self, input: Tensor) -> Tensor:
        levels, token_scales = _shared_bytes(input) if self.shares_bytes else _bytes(input)
        dtype = torch.float32 if cpu_lacks(input.dtype) else kernel_dtype(input.dtype)
        output = torch_compat.onednn_int8_product(levels, self.layer.weight, self._scales, dtype)
        tokenwise.finish(output, self.activation, token_scales, self._bias)
        return output.to(input.dtype).view(*input.shape[:-1], -1)


def use_kernel(module: nn.Module, undo: ExitStack) -> None:
    """If the module is a linear layer that has a kernel, run it on that until `undo` closes."""
    kernel: Kernel
    if type(module) is nn.Linear:
        kernel = WidenedKernel(module) if cpu_lacks(module.weight.dtype) else FloatKernel(module)
    elif isinstance(module, RowScaledLinear) and module.precision == "int8" and torch_compat.HAS_ONEDNN_INT8:
        kernel = Int8Kernel(module, undo)
    elif is_nf4(module) and not rearranges_weights(module):
        kernel = Nf4Kernel(module)
    else:
        return
    swap(undo, module, "forward", kernel)


def _shared_bytes(input: Tensor) -> tuple[Tensor, Tensor]:
    """`_bytes`, made once for layers that take the same tensor in turn, as those of queries, keys and values do."""
    if not hasattr(_latest, "input") or _latest.input() is not input:
        _latest.bytes = _bytes(input)
        _latest.input = weakref.ref(input)
    return _latest.bytes


def _bytes(input: Tensor) -> tuple[Tensor, Tensor]:
    return tokenwise.quantize(input.reshape(-1, input.shape[-1]))
