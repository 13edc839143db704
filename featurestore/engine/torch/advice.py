"""What a user should hear when a job's defaults are a poor fit for this machine."""

import logging

import torch

from featurestore.errors import warn
from featurestore.models.base import Model
from featurestore.models.networks.memory import HEADROOM, QUANTIZED_BYTES
from featurestore.models.precision import has_bf16, is_large
from featurestore.models.settings import ModelSettings
from featurestore.util.runtimes.devices import free_memory

log = logging.getLogger(__name__)

WORKING_BYTES = 4e9  # for batches that are large enough to keep a card busy


def advise_on_device(settings: ModelSettings, device: torch.device) -> None:
    """Warn when a large model lands on a CPU that nobody asked for."""
    if device.type == "cpu" and any(map(is_large, settings.traits.towers.values())):
        warn(
            f"torch finds no GPU, so {settings.name} runs on the CPU, where it is very slow. "
            "`fstore doctor` says why; --device cpu says that you mean it."
        )


def advise_on_precision(settings: ModelSettings, model: Model) -> None:
    """Say so when a loaded model took NF4 by default, on a card that has room for bf16."""
    if settings.recipe.precision != "nf4" or settings.traits.precisions or not has_room_for_bf16(model):
        return
    log.info(
        "%s defaults to nf4, which saves memory. This card has room for --precision bf16, "
        "which is closer to the model and no slower.",
        settings.name,
    )


def has_room_for_bf16(model: Model) -> bool:
    if model.device.type != "cuda" or not has_bf16(model.device):
        return False
    return HEADROOM * bytes_saved_by_nf4(model) + WORKING_BYTES < free_memory(model.device)


def bytes_saved_by_nf4(model: Model) -> float:
    quantized = [module for module in model.network.modules() if hasattr(module, "quant_state")]
    weights = sum(module.in_features * module.out_features for module in quantized)
    return weights * (torch.bfloat16.itemsize - QUANTIZED_BYTES["nf4"])
