"""Putting a CPU's fastest layers into a network: oneDNN's matrix products, and fused kernels between them.

torch otherwise keeps oneDNN's linear layers for compiled models. On AMD processors they run float32 about twice as fast
as its default, and they apply the activation too.
"""

from contextlib import ExitStack

import torch
from torch import nn

from featurestore.engine.torch.kernels.attention import DENSE
from featurestore.engine.torch.kernels.cpu_linears import FloatKernel, Int8Kernel, Kernel, Nf4Kernel, use_kernel
from featurestore.engine.torch.kernels.cpu_norms import use_norm_kernel
from featurestore.engine.torch.kernels.cpu_setup import fuses_attention, has_room_for
from featurestore.models.base import Model
from featurestore.util.switches import swap

FUSED_ACTIVATIONS = {"GELUTanh": "gelu_tanh", "GELUActivation": "gelu", "SiLUActivation": "silu"}
# A linear layer and the activation that follows it, as transformers names them.
ACTIVATED = [("fc1", "activation_fn"), ("gate_proj", "act_fn"), ("dense", "intermediate_act_fn")]


def use_onednn(model: Model, undo: ExitStack) -> None:
    """Put the fast layers in the place of the model's own, until `undo` closes."""
    for module in model.network.modules():
        use_kernel(module, undo)
    _expand_nf4(model)
    for block in model.blocks():
        undo.enter_context(block.register_forward_pre_hook(_contiguous))
    # Other code may read a layer's weight, so only those of known blocks are put in oneDNN's own layout.
    for module in [module for block in model.blocks() for module in block.modules()]:
        _fuse_activation(module, undo)
        use_norm_kernel(module, model.dtype, undo)
        if isinstance(module.forward, FloatKernel):
            module.forward.rearrange(undo)
        if isinstance(module.forward, Int8Kernel):
            module.forward.shares_bytes = True
        attends = hasattr(module, "is_causal") and module.config._attn_implementation == "sdpa"
        if attends and fuses_attention(model.dtype):
            swap(undo, module.config, "_attn_implementation", DENSE)


def _expand_nf4(model: Model) -> None:
    """Expand 4-bit weights once, if memory allows."""
    layers = [module for module in model.network.modules() if isinstance(module.forward, Nf4Kernel)]
    weights = sum(layer.in_features * layer.out_features for layer in layers)
    if has_room_for(weights * model.dtype.itemsize):
        for layer in layers:
            layer.forward.keep_expanded(model.dtype)


def _contiguous(block: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Make a block's input contiguous: patch embeddings arrive transposed, and residual sums would stay so."""
    return tuple(states.contiguous() for states in inputs[:1]) + inputs[1:]


def _fuse_activation(module: nn.Module, undo: ExitStack) -> None:
    for linear_name, activation_name in ACTIVATED:
        kernel = getattr(getattr(module, linear_name, None), "forward", None)
        activation = getattr(module, activation_name, None)
        if isinstance(kernel, Kernel) and (fused := FUSED_ACTIVATIONS.get(type(activation).__name__)):
            swap(undo, kernel, "activation", fused)
            swap(undo, module, activation_name, nn.Identity())
