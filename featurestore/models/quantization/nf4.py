"""bitsandbytes' 4-bit layers."""

import importlib
import logging
import re
import sys
from typing import Any

import torch
import transformers


def nf4_config(unquantized: list[str]) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=[rf"(.*\.)?{re.escape(name)}(\.|$)" for name in [*unquantized, "lm_head"]],
    )


def import_bitsandbytes() -> None:
    """On some CPUs its import tries to fetch a kernel from the hub and run it, so `kernels` is hidden meanwhile."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
