"""Which devices, precisions and backends work on this machine, found by trying each."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from featurestore.devices import choose_device
from featurestore.models.nf4 import import_bitsandbytes
from featurestore.models.precision import compute_dtype, has_bf16, native_precision, obstacle
from featurestore.models.recipe import PRECISIONS
from featurestore.models.row_scaled import RowScaledLinear


@dataclass(frozen=True)
class Check:
    kind: str
    name: str
    works: bool
    detail: str


def doctor(device: str | None = None) -> list[Check]:
    """Precisions and backends are tried on `device`, which defaults to the best one here."""
    chosen, checks = choose_device(device), []
    for kind, name, trial in _trials(chosen):
        try:
            checks.append(Check(kind, name, True, trial()))
        except Exception as error:  # any failure is the answer
            checks.append(Check(kind, name, False, str(error).strip().partition("\n")[0]))
    return checks


def _trials(device: torch.device) -> Iterator[tuple[str, str, Callable[[], str]]]:
    yield "device", "cuda", _cuda
    yield "device", "mps", _mps
    yield "device", "cpu", lambda: f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    for precision in PRECISIONS:
        yield "precision", precision, partial(_precision, precision, device)
    yield "backend", "torch", lambda: f"{torch.__version__} on {device}"
    for backend in ("onnx", "tensorrt"):
        yield "backend", backend, partial(_provider, backend)
    yield "search", "faiss", _faiss
    yield "extra", "s3", partial(_extra, "obstore", "s3")
    yield "extra", "ray", partial(_extra, "ray", "ray")


def _cuda() -> str:
    if not torch.backends.cuda.is_built():
        raise RuntimeError("this build of torch has no CUDA; install one that has")
    if not torch.cuda.is_available():
        raise RuntimeError(f"no NVIDIA card with a driver for CUDA {torch.version.cuda}; check nvidia-smi")
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "; ".join(f"{card.name}, {card.total_memory / 2**30:.0f} GiB" for card in cards)


def _mps() -> str:
    if not torch.backends.mps.is_available():
        raise RuntimeError("needs a Mac with Apple silicon")
    return "Apple GPU"


def _precision(precision: str, device: torch.device) -> str:
    if problem := obstacle(precision, device):
        raise RuntimeError(problem)
    dtype = compute_dtype(precision)
    linear = torch.nn.Linear(64, 64, device=device, dtype=dtype)
    layer: torch.nn.Module = RowScaledLinear(linear, precision) if precision in ("int8", "fp8") else linear
    if precision == "nf4":
        import_bitsandbytes()
        from bitsandbytes.nn import LinearNF4

        layer = LinearNF4(64, 64, compute_dtype=dtype).to(device)
    with torch.inference_mode():
        layer(torch.ones(32, 64, device=device, dtype=dtype))
    emulated = (dtype == torch.bfloat16 and not has_bf16(device)) or (precision, device.type) == ("fp16", "cpu")
    return "the default" if precision == native_precision(str(device)) else "may be emulated, and slow" * emulated


def _provider(backend: str) -> str:
    from featurestore.export.providers import check

    return check(backend)


def _faiss() -> str:
    import faiss

    return f"{faiss.__version__} on {'the GPU' if faiss.get_num_gpus() else 'the CPU'}"


def _extra(module: str, extra: str) -> str:
    try:
        return f"{module} {importlib.import_module(module).__version__}"
    except ImportError as error:
        raise RuntimeError(f"{module} is not installed; in the checkout, run: pip install '.[{extra}]'") from error
