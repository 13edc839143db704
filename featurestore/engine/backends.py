"""Where and on what a model runs. None of this is part of a recipe, but it limits the precisions to choose from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from featurestore.engine.onnx import cache
from featurestore.engine.onnx.plans import INT8_SCHEME, default_precision
from featurestore.engine.onnx.support import check_exportable, in_precision
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.models.views import depth_for
from featurestore.util.arrays.tokens import is_token_view

if TYPE_CHECKING:
    import torch

    from featurestore.engine.rows.windows import Samples
    from featurestore.engine.torch.runners import Runner
    from featurestore.models.base import Model

Backend = Literal["torch", "onnx", "tensorrt"]
BACKENDS = get_args(Backend)


@dataclass(frozen=True)
class Machine:
    """The backend and the device that a user asks for, and what may run there."""

    backend: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    precision_is_default: bool = False  # neither the user nor the store has named one
    recheck: bool = False  # whether to check a path that has passed here before

    def __post_init__(self) -> None:
        if self.backend not in (None, *BACKENDS):
            raise InputError(f"Unknown backend {self.backend!r}. Choose from: {', '.join(BACKENDS)}.")

    def require(self, precision: str) -> None:
        """Refuse a device or backend that was asked for and is missing, even if stored vectors would do."""
        if self.backend in ("onnx", "tensorrt"):
            from featurestore.engine.onnx.runtime import providers

            providers.require(providers.provider_for(self.backend, self.device, precision), self.device)
        elif self.device not in (None, "cpu"):
            from featurestore.util.runtimes.devices import choose_device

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
        check_exportable(settings)
        return in_precision(settings, "int8")
    return settings


def can_take_windows(settings: ModelSettings) -> bool:
    """Whether a model that cuts long texts could embed them in windows."""
    recipe = settings.recipe
    return not recipe.long and recipe.family != "any_sentence" and recipe.quantization != INT8_SCHEME


def make_runner(
    model: "Model", settings: ModelSettings, machine: Machine, device: "torch.device", samples: "Samples"
) -> "Runner":
    """The backend that was asked for; else an export that was timed faster here; else torch.

    In torch the model stops after the deepest layer that the samples' views read, and can give no later view.
    """
    from featurestore.engine.torch.backend import TorchBackend
    from featurestore.engine.torch.checking.check import PathCheck
    from featurestore.engine.torch.checking.check_rows import check_cases
    from featurestore.engine.torch.checking.checked_runner import CheckedRunner

    views = [view for _, wanted in samples.values() for view in wanted]
    if machine.backend in ("onnx", "tensorrt") or settings.recipe.quantization == INT8_SCHEME:
        from featurestore.engine.onnx.lookup import exported_runner

        if any(map(is_token_view, views)):
            raise InputError("An export gives pooled views only. For tokens, use --backend torch.")
        return exported_runner(model, settings, samples, machine.backend, machine.device, machine.trust_remote_code)
    depth = depth_for(views)
    if machine.backend is None and depth is None and cache.has_any(settings.recipe):
        from featurestore.engine.onnx.lookup import faster_runner

        if runner := faster_runner(model, device, samples):
            return runner
    model.depth = depth
    backend = TorchBackend(model, device, settings.traits)
    cases = check_cases(model, settings.traits, samples)
    return CheckedRunner(PathCheck(backend, cases, remember=not machine.recheck))
