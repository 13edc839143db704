"""Whether a network's weights fit a device, known from its config alone."""

import torch

from featurestore.errors import ModelError
from featurestore.models.precision import compute_dtype, obstacle
from featurestore.models.recipe import SCHEMES, Recipe
from featurestore.models.traits import VISION_SIDE
from featurestore.util.runtimes.devices import free_memory

QUANTIZED_BYTES = {"int8": 1.0, "fp8": 1.0, "nf4": 0.52}  # for each weight; NF4's includes its block scales
HEADROOM = 1.1  # for a small batch's activations


def weight_bytes(network: torch.nn.Module, precision: str, unquantized: list[str]) -> int:
    """The memory that a network's weights would take in a precision. The network may be on the meta device."""
    plain = compute_dtype(precision).itemsize
    kept = {*unquantized, "lm_head"}
    total = sum(buffer.nbytes for buffer in network.buffers())
    for name, parameter in network.named_parameters():
        owner = name.rpartition(".")[0]
        linear = isinstance(network.get_submodule(owner), torch.nn.Linear) and kept.isdisjoint(owner.split("."))
        total += int(parameter.numel() * (QUANTIZED_BYTES.get(precision, plain) if linear else plain))
    return total


def check_fit(source: str, network: torch.nn.Module, recipe: Recipe, device: torch.device) -> None:
    """Refuse a load that can't fit, naming the closest precision that would."""
    kept = recipe.unquantized or VISION_SIDE
    free = free_memory(device)
    needed = HEADROOM * weight_bytes(network, recipe.precision, kept)
    if needed <= free:
        return
    quantized_already = recipe.quantization not in (None, *SCHEMES.values())
    fix = "Free some memory, or choose a larger --device or a smaller model."
    for precision in ["bf16"] if quantized_already else ["nf4", "int8", "bf16"]:
        size = HEADROOM * weight_bytes(network, precision, kept)
        if size <= free and not obstacle(precision, device):
            fix = f"Use --precision {precision}, which needs {size / 1e9:.1f} GB."
    raise ModelError(
        f"{source} needs {needed / 1e9:.1f} GB in {recipe.precision}, and {device} has {free / 1e9:.1f} GB free. {fix}"
    )
