"""Which devices, precisions and backends work on this machine, found by trying each."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from featurestore.engine.diagnosis.model_trial import ModelTrial, try_model
from featurestore.errors import FstoreError, InputError, ModelError, reason_of
from featurestore.models.precision import compute_dtype, cpu_lacks, has_bf16, native_precision, obstacle
from featurestore.models.quantization.nf4 import import_bitsandbytes
from featurestore.models.quantization.row_scaled import RowScaledLinear
from featurestore.models.recipe import PRECISIONS, Precision
from featurestore.models.settings import ModelOptions
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import Records
from featurestore.util.runtimes.devices import choose_device, free_memory


@dataclass(frozen=True)
class Check:
    """One line of `doctor`'s answer.

    Attributes:
        kind: What was tried, such as `"device"`, `"precision"` or `"backend"`.
        name: Which one.
        works: Whether it works here.
        detail: What was found, or why it doesn't work.
    """

    kind: str
    name: str
    works: bool
    detail: str


@public
def doctor(
    device: str | None = None,
    *,
    model: str | Path | None = None,
    precision: Precision | None = None,
    weights: str | Path | None = None,
    revision: str | None = None,
    max_tokens: int | None = None,
    trust_remote_code: bool = False,
) -> Records[Check]:
    """Try each device, precision and backend; or, given a model, check and time that model.

    Args:
        device: Where all is tried. By default, the best one here.
        model: A preset, hub id or folder, whose fast path is checked and timed on made-up rows.
        precision: As for `materialize`.
        weights: As for `materialize`.
        revision: As for `materialize`.
        max_tokens: As for `materialize`.
        trust_remote_code: As for `materialize`.

    Returns:
        What works and what doesn't, with the reasons.

    Example:
        ```python
        for check in featurestore.doctor():
            print(check.kind, check.name, check.works, check.detail)
        ```
    """
    options = ModelOptions(weights, revision, precision, None, max_tokens, trust_remote_code)
    if model is not None:
        return Records(_model_checks(try_model(model, options, device)))
    if options != ModelOptions():
        raise InputError("These options are about a model. Name one with --model.")
    try:
        chosen = choose_device(device)
    except ModelError:  # a card that can't start: its own line says why
        chosen = torch.device("cpu")
    checks = Records[Check]()
    for kind, name, trial in _trials(chosen):
        try:
            checks.append(Check(kind, name, True, trial()))
        except Exception as error:  # any failure is the answer
            reason = " ".join(str(error).splitlines()) if isinstance(error, FstoreError) else reason_of(error)
            checks.append(Check(kind, name, False, reason))
    return checks


def _model_checks(trial: ModelTrial) -> list[Check]:
    check = trial.check
    agreement = f"error {check['error']:.1e} against one row at a time, where {check['tolerance']:g} passes"
    checks = [Check("model", trial.name, True, f"{trial.precision} on {trial.device}")]
    checks += [Check("path", path, False, "failed the check, as the warning says") for path in check["failed"]]
    checks.append(Check("path", check["path"], True, agreement))
    checks += [Check("speed", rows, True, f"{rate:,.1f} rows a second") for rows, rate in trial.rates.items()]
    checks.append(Check("memory", "peak", True, f"{trial.peak_bytes / 1e9:.1f} GB"))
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
    if not torch.cuda.device_count():
        raise RuntimeError("torch finds no NVIDIA card; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    free_memory(choose_device("cuda"))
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
    if precision == native_precision(str(device)):
        return "the default"
    if device.type == "cpu":
        return "computed in float32, and no faster" if precision != "int8" and cpu_lacks(dtype) else ""
    return "may be emulated, and slow" if dtype == torch.bfloat16 and not has_bf16(device) else ""


def _provider(backend: str) -> str:
    from featurestore.engine.onnx.runtime.providers import check

    return check(backend)


def _faiss() -> str:
    import faiss

    from featurestore.probes.faiss_gpu import choose_gpu, problem_with

    if (card := choose_gpu(None)) is None:
        return f"{faiss.__version__} on the CPU"
    problem = problem_with(card)
    place = f"the CPU, since the GPU fails: {problem}" if problem else "the GPU"
    return f"{faiss.__version__} on {place}"


def _extra(module: str, extra: str) -> str:
    try:
        return f"{module} {importlib.import_module(module).__version__}"
    except ImportError as error:
        raise RuntimeError(f"{module} is not installed; in the checkout, run: pip install '.[{extra}]'") from error
