"""What a CPU can run, and what every path on it needs."""

import torch

from featurestore.models.base import Model
from featurestore.models.precision import cpu_lacks
from featurestore.models.quantization.nf4 import is_nf4, keep_plain_layout
from featurestore.util.host import keep_freed_memory
from featurestore.util.runtimes import torch_compat
from featurestore.util.runtimes.devices import free_memory

WIDENING_SHARE = 0.25  # of the free memory, the most that wider copies of the weights may take


def suit_cpu(model: Model) -> None:
    """Spare a loaded model the CPU's slow ways, on every path.

    A half precision that the processor lacks keeps its rounded weights, and computes in float32 if memory allows.
    """
    keep_freed_memory()
    network = model.network if model.generator is None else model.generator
    halves = [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.dtype == model.dtype]
    widened_bytes = 2 * sum(tensor.nbytes for tensor in halves)
    if cpu_lacks(model.dtype) and has_room_for(widened_bytes):
        for tensor in halves:
            tensor.data = tensor.data.float()
        model.dtype = torch.float32
    for layer in filter(is_nf4, network.modules()):
        layer.compute_dtype = model.dtype
        if model.generator is None or cpu_lacks(torch.bfloat16):
            keep_plain_layout(layer)


def has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch_compat.HAS_ONEDNN and torch_compat.IS_X86


def fuses_attention(dtype: torch.dtype) -> bool:
    """Whether the fused kernel should take attention. With AMX, torch's own multiplies bf16 on that."""
    return not (dtype == torch.bfloat16 and torch_compat.cpu_has("amx_tile"))


def has_room_for(widened_bytes: int) -> bool:
    return widened_bytes <= WIDENING_SHARE * free_memory(torch.device("cpu"))
