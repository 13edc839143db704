"""Where and on what a model runs. None of this is part of a recipe."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from featurestore.errors import InputError
from featurestore.models.settings import ModelSettings

if TYPE_CHECKING:
    import torch

    from featurestore.engine.plan import Samples
    from featurestore.engine.runners import Runner
    from featurestore.models.base import Model

BACKENDS = ("torch",)


@dataclass(frozen=True)
class Machine:
    backend: str | None = None
    device: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.backend not in (None, *BACKENDS):
            raise InputError(f"Unknown backend {self.backend!r}. Choose from: {', '.join(BACKENDS)}.")


def make_runner(
    model: "Model", settings: ModelSettings, machine: Machine, device: "torch.device", samples: "Samples"
) -> "Runner":
    from featurestore.engine.torch_backend import torch_runner

    return torch_runner(model, device, max(tower.width for tower in settings.traits.towers.values()))
