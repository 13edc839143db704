"""Choosing the device that torch computes on, and how much room it has."""

import sys

import torch

from featurestore.errors import InputError
from featurestore.host import available_memory


def choose_device(asked: str | None = None) -> torch.device:
    """CUDA, else Apple's MPS, else the CPU. A device that is asked for and absent is an error."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if asked is None:
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = asked.partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {asked!r}. Use cpu, mps, cuda or cuda:N.")
    if int(index or 0) >= present[kind]:
        raise InputError(f"This machine has no device {asked!r}. Leave out --device, or see why with `fstore doctor`.")
    return torch.device(asked)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_memory() if device.type == "cpu" else sys.maxsize  # the meta device holds no data
