"""What runs a graph here. A provider that can't load is an error, never a run on the CPU."""

import ctypes
import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import torch

from featurestore.engine.onnx.plans import shipped_plans
from featurestore.errors import InputError, ModelError
from featurestore.util.runtimes.devices import choose_device, processor_name

DRIVER = "libcuda.so.1"
# What ONNX Runtime's CUDA provider links; {} is its CUDA release.
CUDA_LIBRARIES = (DRIVER, "libcudart.so.{}", "libcublasLt.so.{}", "libcublas.so.{}", "libcurand.so.10")


def provider_for(backend: str | None, device: str | None, precision: str | None = None) -> str:
    if backend == "tensorrt":
        return backend
    device = device or ("cpu" if precision == "int8" else choose_device().type)  # only the CPU has int8
    return "cuda" if device.startswith("cuda") else "cpu"


def usual_plan(provider: str) -> Path:
    hopper = provider != "cpu" and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return shipped_plans()["cpu" if provider == "cpu" else "h100" if hopper else "a100"]


def require(provider: str, device: str | None = None) -> torch.device:
    """The device that the provider computes on, once its libraries are known to load."""
    kind = "cpu" if provider == "cpu" else "cuda"
    if device and not device.startswith(kind):
        raise InputError(f"The {provider} provider runs on {kind}, not on {device}. Leave out --device.")
    if provider == "cuda":
        _load_cuda_provider()
    elif provider == "tensorrt":
        tensorrt()
        _load("TensorRT", DRIVER)
    chosen = choose_device(device or kind)
    if provider == "tensorrt":
        _check_architecture(chosen)
    return chosen


def _check_architecture(device: torch.device) -> None:
    """TensorRT for RTX loads on any card, but builds engines only for the architectures that it lists."""
    library = tensorrt()
    architecture = "SM{}{}".format(*torch.cuda.get_device_capability(device))
    if library.__name__ == "tensorrt_rtx" and not hasattr(library.ComputeCapability, architecture):
        raise ModelError(
            f"tensorrt-rtx can't build for this card ({architecture}). In the checkout, run: pip install '.[tensorrt]'"
        )


def check(backend: str) -> str:
    """What a backend would run on here. Raises with the reason if it can't run."""
    provider = provider_for(backend, None)
    return hardware(provider, require(provider))


def hardware(provider: str, device: torch.device) -> str:
    """All that a gate's verdict, a timing and a TensorRT engine hold for."""
    if provider == "tensorrt":
        library = f"{tensorrt().__name__} {tensorrt().__version__}"
    else:
        from featurestore.util.runtimes.ort import onnxruntime

        library = f"onnxruntime {onnxruntime.__version__}"
    if device.type == "cuda":
        return f"{library} on {torch.cuda.get_device_name(device)}"
    return f"{library} on {processor_name()}"


def tensorrt() -> ModuleType:
    """TensorRT itself, or else TensorRT for RTX, which has the same interface."""
    problems = []
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            problems.append(error)
    raise ModelError(
        f"The tensorrt library can't be loaded: {problems[0]}. In the checkout, run: pip install '.[tensorrt]'"
    )


def _load_cuda_provider() -> None:
    from featurestore.util.runtimes.ort import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise ModelError("This build of ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in its place.")
    _load("ONNX Runtime's CUDA provider", DRIVER)
    with redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()  # finds the libraries that came as wheels
    for library in CUDA_LIBRARIES:
        _load("ONNX Runtime's CUDA provider", library.format(onnxruntime.cuda_version.partition(".")[0]))


def _load(user: str, library: str) -> None:
    if sys.platform != "linux":
        return  # the names differ; a session checks its own providers all the same
    try:
        ctypes.CDLL(library)
    except OSError as error:
        fix = "Run it on a machine with an NVIDIA card and driver"
        fix = fix if library == DRIVER else "Install it: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        raise ModelError(f"{user} needs {library}, which can't be loaded here. {fix}.") from error
