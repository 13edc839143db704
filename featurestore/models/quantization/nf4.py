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
