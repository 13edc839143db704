"""Which precisions a device runs, and in what type it computes them."""

import torch

from featurestore.models.traits import Tower
from featurestore.util.runtimes.devices import choose_device
from featurestore.util.runtimes.torch_compat import cpu_has, onednn_has_fp16

LARGE = 4e9  # 12 × depth × width² passes this from the 7B models on


def compute_dtype(precision: str) -> torch.dtype:
    """The type of the activations, and of the weights that stay unquantized."""
    return {"fp32": torch.float32, "fp16": torch.float16}.get(precision, torch.bfloat16)


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is in the hardware, and so faster than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "mps" or cpu_has("avx512_bf16")


def cpu_lacks(dtype: torch.dtype) -> bool:
    """Whether this is a half precision that the processor has no instructions for."""
    if dtype == torch.float16:
        return not onednn_has_fp16()
    return dtype == torch.bfloat16 and not cpu_has("avx512_bf16")


def native_precision(device: str | None) -> str:
    """The fastest unquantized precision on a device."""
    return "bf16" if has_bf16(choose_device(device)) else "fp32"


def is_large(tower: Tower) -> bool:
    """Whether a tower is of the 7B class."""
    return 12 * tower.depth * tower.width**2 > LARGE


def default_precision(decoder: Tower) -> str | None:
    """NF4 for a language model so large that half precision wouldn't fit a 12 GB card."""
    return "nf4" if is_large(decoder) else None


def obstacle(precision: str, device: torch.device) -> str | None:
    """Why this precision can't run on this device, if it can't."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    if precision == "fp8" and (capability or (0, 0)) < (8, 9):
        return "fp8 needs an Ada or Hopper card; on an A100 or a CPU, use --precision int8"
    if precision == "int8" and device.type != "cpu" and (capability or (0, 0)) < (8, 0):
        return "int8 needs a CPU, or a card from the A100 on; use --precision nf4"
    return None
