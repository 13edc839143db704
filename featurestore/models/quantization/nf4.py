"""bitsandbytes' 4-bit layers."""

import importlib
import logging
import re
import sys
import threading
from contextlib import ExitStack
from typing import Any

import torch
import transformers

_importing = threading.Lock()


def nf4_config(unquantized: list[str]) -> Any:
    """The config that has transformers quantize every linear layer but those in `unquantized`."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=[rf"(.*\.)?{re.escape(name)}(\.|$)" for name in [*unquantized, "lm_head"]],
    )


def is_nf4(module: torch.nn.Module) -> bool:
    return hasattr(module, "quant_state")


def dequantized(layer: Any) -> torch.Tensor:
    """A 4-bit layer's weight in bfloat16. The layer must keep its plain layout."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def keep_plain_layout(layer: Any) -> None:
    """Stop a layer from taking bitsandbytes' kernel for AVX512-BF16, which suits only a few tokens at a time."""
    layer.support_avx512bf16_for_cpu = False


def rearranges_weights(network: torch.nn.Module) -> bool:
    """Whether some layer puts its weight in that kernel's layout, during its first batch."""
    return any(getattr(module, "support_avx512bf16_for_cpu", False) for module in network.modules())


def import_bitsandbytes() -> None:
    """Import bitsandbytes with `kernels` hidden, or on some CPUs it would fetch a kernel from the hub and run it."""
    modules: dict[str, Any] = sys.modules
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    with _importing, ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)  # it would advise installing `kernels`
        if "kernels" in modules:
            undo.callback(modules.update, kernels=modules["kernels"])
        else:
            undo.callback(modules.pop, "kernels", None)
        modules["kernels"] = None
        importlib.import_module("bitsandbytes")
