"""Choosing the device that torch computes on, how much room it has, and which of its kernels may run."""

import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featurestore.errors import InputError, ModelError, reason_of
from featurestore.util.host import available_memory
from featurestore.util.runtimes import torch_compat
from featurestore.util.switches import Switch

FIRST_DRIVER = {"12": 525, "13": 580}  # NVIDIA's first driver for each major release of CUDA


def choose_device(asked: str | None = None) -> torch.device:
    """CUDA, else Apple's MPS, else the CPU. A device that is asked for and missing, or can't start, is an error."""
    if asked == "cpu":
        return torch.device(asked)
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    name = asked or next(kind for kind, count in present.items() if count)
    kind, _, index = name.partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise InputError(f"Unknown device {asked!r}. Use cpu, mps, cuda or cuda:N.")
    if int(index or 0) >= present[kind]:
        raise InputError(f"This machine has no device {asked!r}. Leave out --device, or see why with `fstore doctor`.")
    device = torch.device(name)
    if kind == "cuda":
        _check_card(device)
    return device


def _check_card(device: torch.device) -> None:
    """Refuse a card that the driver lists, as it does every card, but that this build of torch can't use."""
    cuda = str(torch.version.cuda)
    try:
        major, minor = torch.cuda.get_device_capability(device)
    except RuntimeError as error:
        driver = FIRST_DRIVER.get(cuda.partition(".")[0])
        needed = f"NVIDIA's driver {driver} or later" if driver else "a driver for it"
        raise ModelError(
            f"This machine has an NVIDIA card, but CUDA can't start: {_first_sentence(error)}.\n"
            f"This torch is built for CUDA {cuda}, which needs {needed}; nvidia-smi shows yours. "
            "Upgrade the driver; or, on a data-centre card such as the A100, put the libraries of NVIDIA's "
            "cuda-compat package first on LD_LIBRARY_PATH. To compute on the CPU, pass --device cpu."
        ) from error
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    if 10 * major + minor < min(built_for, default=0):
        raise ModelError(
            f"This torch, built for CUDA {cuda}, has no kernels for a card as old as the "
            f"{torch.cuda.get_device_name(device)}. Install a build that has, or pass --device cpu."
        )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def processor_name() -> str:
    """The CPU's model, and the instructions that torch uses on it."""
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    vnni = ", VNNI" if torch_compat.cpu_has("avx512_vnni") else ""
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}{vnni})"


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on a device."""
    if device.type == "cuda":
        try:
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(device)[0]
        except RuntimeError as error:  # this is the first call that needs room on the card
            raise ModelError(
                f"The card {device} is full, busy or broken: {_first_sentence(error)}. "
                "See what holds it with nvidia-smi, or choose another --device."
            ) from error
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_memory() if device.type == "cpu" else sys.maxsize  # the meta device holds no data


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """An array as a tensor on a device. A copy from unpinned memory would wait for all that a card has queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def float32_products(tf32: bool) -> AbstractContextManager[None]:
    """Within it, float32 products keep all their bits, or on CUDA may use TF32. Where calls overlap, all bits win."""
    return _tf32(tf32)


def without_cudnn_attention() -> AbstractContextManager[None]:
    """Within it, SDPA doesn't use cuDNN, which plans anew for each shape. Nearly every batch of ours has a new one."""
    return _no_cudnn_attention()


@Switch
@contextmanager
def _tf32(allowed: int) -> Iterator[None]:
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [switch.fp32_precision for switch in switches]
    overall = "highest"
    with suppress(RuntimeError):  # it can't be read once a program has set the newer switches apart
        overall = torch.get_float32_matmul_precision()
    # torch's compiler and exporter read the older flags, and fail where those disagree with the newer switches.
    backends.cuda.matmul.allow_tf32 = bool(allowed)
    backends.cudnn.allow_tf32 = bool(allowed)
    for switch in switches:
        if not allowed and switch.fp32_precision != "none":
            switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        backends.cudnn.allow_tf32 = before[1] == "tf32"
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


@Switch
@contextmanager
def _no_cudnn_attention(_: int) -> Iterator[None]:
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _first_sentence(error: Exception) -> str:
    """Why CUDA failed, without the advice that torch adds."""
    return reason_of(error).partition(". ")[0]
