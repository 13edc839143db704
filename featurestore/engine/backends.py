"""Where and on what a model runs. None of this is part of a recipe, but it limits the precisions to choose from."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from featurestore.engine.onnx import cache
from featurestore.engine.onnx.plans import INT8_SCHEME, default_precision
from featurestore.engine.onnx.support import check_exportable
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions, ModelSettings

if TYPE_CHECKING:
    import torch

    from featurestore.engine.plan import Samples
    from featurestore.engine.torch.runners import Runner
    from featurestore.models.base import Model

BACKENDS = ("torch", "onnx", "tensorrt")


@dataclass(frozen=True)
class Machine:
    backend: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    precision_is_default: bool = False  # neither the user nor the store has named one
    recheck: bool = False  # whether to check a path that has passed here before

    def __post_init__(self) -> None:
        if self.backend not in (None, *BACKENDS):
            raise InputError(f"Unknown backend {self.backend!r}. Choose from: {', '.join(BACKENDS)}.")

    def require(self, precision: str) -> None:
        """Refuse a device or backend that was asked for and is absent, even if stored vectors would do."""
        if self.backend in ("onnx", "tensorrt"):
            from featurestore.engine.onnx.runtime import providers

            providers.require(providers.provider_for(self.backend, self.device, precision), self.device)
        elif self.device not in (None, "cpu"):
            from featurestore.util.devices import choose_device

            choose_device(self.device)


def suited(
    settings: ModelSettings, stored: ModelSettings | None, asked: ModelOptions, backend: str | None, device: str | None
) -> ModelSettings:
    """The settings with a first precision that the backend has, and with the backend's own way to do int8."""
    exported = backend in ("onnx", "tensorrt")
    if exported:
        check_exportable(settings)
    if exported and not (stored or asked.precision):
        from featurestore.engine.onnx.runtime.providers import provider_for

        settings = in_precision(settings, default_precision(provider_for(backend, device)))
    kept = backend is None and stored is not None and stored.recipe.quantization == INT8_SCHEME
    if settings.recipe.precision == "int8" and (exported or kept):
        return in_precision(settings, "int8")
    return settings


def in_precision(settings: ModelSettings, precision: str) -> ModelSettings:
    """The same model in a floating-point precision, or in ONNX Runtime's int8."""
    scheme, kept = (INT8_SCHEME, settings.traits.unquantized) if precision == "int8" else (None, [])
    recipe = replace(settings.recipe, precision=precision, quantization=scheme, unquantized=kept)
    return replace(settings, recipe=recipe)


def make_runner(
    model: "Model", settings: ModelSettings, machine: Machine, device: "torch.device", samples: "Samples"
) -> "Runner":
    """The backend that was asked for; else an export that was timed faster here; else torch."""
    from featurestore.engine.torch.backend import TorchBackend
    from featurestore.engine.torch.check import PathCheck
    from featurestore.engine.torch.check_rows import check_cases
    from featurestore.engine.torch.checked_runner import CheckedRunner

    if machine.backend in ("onnx", "tensorrt") or settings.recipe.quantization == INT8_SCHEME:
        from featurestore.engine.onnx.lookup import exported_runner

        return exported_runner(model, settings, machine, samples)
    if machine.backend is None and cache.has_any(settings.recipe):
        from featurestore.engine.onnx.lookup import faster_runner

        if runner := faster_runner(model, device, samples):
            return runner
    backend = TorchBackend(model, device, settings.traits)
    cases = check_cases(model, settings.traits, samples)
    return CheckedRunner(PathCheck(backend, cases, remember=not machine.recheck))
