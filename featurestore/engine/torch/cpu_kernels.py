"""oneDNN's linear layers, which torch otherwise keeps for compiled models.

On AMD processors they run float32 about twice as fast as the default, and they apply the activation for free.
"""

import platform
from contextlib import ExitStack

import torch
from torch import nn

from featurestore.engine.torch.dense_attention import DENSE
from featurestore.models.base import Model
from featurestore.models.precision import has_bf16
from featurestore.util import torch_compat
from featurestore.util.switches import swap

FUSED_ACTIVATIONS = {"GELUTanh": "gelu_tanh", "GELUActivation": "gelu", "SiLUActivation": "silu"}
FEWEST_WIDENED_ROWS = 16  # fewer don't repay copying the weight
# A linear layer and the activation that follows it, as transformers names them.
ACTIVATED = [("fc1", "activation_fn"), ("gate_proj", "act_fn"), ("dense", "intermediate_act_fn")]


class OneDnnLinear(nn.Linear):
    """A linear layer on oneDNN, with the activation that follows it."""

    activation: torch_compat.Activation = "none"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch_compat.onednn_linear(input, self.weight, self.bias, self.activation)


class WidenedLinear(nn.Linear):
    """A linear layer that computes in float32, for a half precision that the processor lacks."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() < FEWEST_WIDENED_ROWS * self.in_features:
            return super().forward(input)
        bias = None if self.bias is None else self.bias.float()
        output = torch_compat.onednn_linear(input.float(), self.weight.float(), bias)
        return output.to(input.dtype)


def has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch_compat.HAS_ONEDNN and platform.machine() in ("x86_64", "AMD64")


def use_onednn(model: Model, undo: ExitStack) -> None:
    """Put oneDNN's layers in the place of the model's own, until `undo` closes."""
    native = {torch.bfloat16: has_bf16(model.device), torch.float16: torch_compat.onednn_has_fp16()}
    for module in model.network.modules():
        if type(module) is nn.Linear:
            swap(undo, module, "__class__", OneDnnLinear if native.get(model.dtype, True) else WidenedLinear)
    for block in model.blocks():
        undo.enter_context(block.register_forward_pre_hook(_contiguous))
    # Other code may read a layer's weight, so only those of known blocks are put in oneDNN's own layout.
    for module in [module for block in model.blocks() for module in block.modules()]:
        _fuse_activation(module, undo)
        if isinstance(module, OneDnnLinear):
            module.weight = nn.Parameter(torch_compat.onednn_weight(module.weight), requires_grad=False)
            undo.callback(_restore_layout, module)
        if hasattr(module, "is_causal") and module.config._attn_implementation == "sdpa":
            swap(undo, module.config, "_attn_implementation", DENSE)


def _restore_layout(linear: nn.Linear) -> None:
    linear.weight = nn.Parameter(linear.weight.to_dense(), requires_grad=False)


def _contiguous(block: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Make a block's input contiguous: patch embeddings arrive transposed, and residual sums would stay so."""
    return tuple(states.contiguous() for states in inputs[:1]) + inputs[1:]


def _fuse_activation(module: nn.Module, undo: ExitStack) -> None:
    for linear_name, activation_name in ACTIVATED:
        linear = getattr(module, linear_name, None)
        activation = getattr(module, activation_name, None)
        if isinstance(linear, OneDnnLinear) and (fused := FUSED_ACTIVATIONS.get(type(activation).__name__)):
            swap(undo, linear, "activation", fused)
            swap(undo, module, activation_name, nn.Identity())
