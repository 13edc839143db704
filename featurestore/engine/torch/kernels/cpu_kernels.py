"""Setting a network up for a CPU, with oneDNN's linear layers, which torch otherwise keeps for compiled models.

On AMD processors they run float32 about twice as fast as the default, and they apply the activation for free.
"""

from contextlib import ExitStack

import torch
from torch import nn

from featurestore.engine.torch.kernels.cpu_linears import FloatKernel, Int8Kernel, Kernel, use_kernel
from featurestore.engine.torch.kernels.dense_attention import DENSE
from featurestore.models.base import Model
from featurestore.models.precision import cpu_lacks
from featurestore.models.quantization.nf4 import is_nf4, keep_plain_layout
from featurestore.util.host import keep_freed_memory
from featurestore.util.runtimes import torch_compat
from featurestore.util.runtimes.devices import free_memory
from featurestore.util.switches import swap

FUSED_ACTIVATIONS = {"GELUTanh": "gelu_tanh", "GELUActivation": "gelu", "SiLUActivation": "silu"}
# A linear layer and the activation that follows it, as transformers names them.
ACTIVATED = [("fc1", "activation_fn"), ("gate_proj", "act_fn"), ("dense", "intermediate_act_fn")]
WIDENING_SHARE = 0.25  # of the free memory, the most that float32 copies of the weights may take


def suit_cpu(model: Model) -> None:
    """Spare a loaded model the CPU's slow ways, on every path.

    A half precision that the processor lacks keeps its rounded weights, and computes in float32 if memory allows.
    """
    keep_freed_memory()
    network = model.network if model.generator is None else model.generator
    halves = [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.dtype == model.dtype]
    widened_bytes = 2 * sum(tensor.nbytes for tensor in halves)
    if cpu_lacks(model.dtype) and widened_bytes <= WIDENING_SHARE * free_memory(model.device):
        for tensor in halves:
            tensor.data = tensor.data.float()
        model.dtype = torch.float32
    for layer in filter(is_nf4, network.modules()):
        layer.compute_dtype = model.dtype
        if model.generator is None or cpu_lacks(torch.bfloat16):
            keep_plain_layout(layer)


def has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch_compat.HAS_ONEDNN and torch_compat.IS_X86


def use_onednn(model: Model, undo: ExitStack) -> None:
    """Put oneDNN's layers in the place of the model's own, until `undo` closes."""
    for module in model.network.modules():
        use_kernel(module, undo)
    for block in model.blocks():
        undo.enter_context(block.register_forward_pre_hook(_contiguous))
    # Other code may read a layer's weight, so only those of known blocks are put in oneDNN's own layout.
    for module in [module for block in model.blocks() for module in block.modules()]:
        _fuse_activation(module, undo)
        if isinstance(module.forward, FloatKernel):
            module.forward.rearrange(undo)
        if isinstance(module.forward, Int8Kernel):
            module.forward.shares_bytes = True
        if hasattr(module, "is_causal") and module.config._attn_implementation == "sdpa":
            swap(undo, module.config, "_attn_implementation", DENSE)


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
