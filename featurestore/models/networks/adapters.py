"""A PEFT LoRA folder as a model: which base it adapts, and how it joins that base's network."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from featurestore.datasets import file_digests
from featurestore.errors import ModelError

if TYPE_CHECKING:
    import torch

    from featurestore.models.checkpoint import Checkpoint

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRAINING = "training.json"  # written by `fstore finetune`
# Levels of a module's path that depend on the class, and on the release of transformers, that it was trained with.
WRAPPERS = {"base_model", "model", "language_model", "vision_model", "base_layer"}
HEADS = {"lm_head", "score", "classifier", "cls", "qa_outputs"}


def is_adapter(source: str) -> bool:
    """Whether a resolved source is a folder that holds an adapter and no whole model."""
    folder = Path(source)
    return folder.is_absolute() and (folder / CONFIG).is_file() and not (folder / "config.json").exists()


def adapter_identity(folder: str, rehash: bool = False) -> str:
    """The digest of an adapter's files, by which a recipe names it."""
    config, *weights = file_digests([str(Path(folder) / name) for name in (CONFIG, *WEIGHTS)], rehash=rehash)
    if not (config and any(weights)):
        raise ModelError(f"{folder} is missing {CONFIG} or {WEIGHTS[0]}. Name the adapter's place with --weights.")
    return "xxh3:" + xxhash.xxh3_128_hexdigest(config + b"".join(filter(None, weights)))


def apply_adapter(network: Any, checkpoint: "Checkpoint", precision: str) -> None:
    """Add the checkpoint's adapter to a network. Every tensor must find its place, but for those of a task's head."""
    from featurestore.models.networks.depth import is_dropped
    from featurestore.models.quantization.nf4 import import_bitsandbytes

    import_bitsandbytes()
    import peft

    folder = str(checkpoint.adapter)
    config: Any = peft.PeftConfig.from_pretrained(folder)
    if config.peft_type != "LORA" or config.alora_invocation_tokens:
        raise ModelError(f"{folder} is not a plain LoRA adapter. Merge it with merge_and_unload(), and save that.")
    modules = {_bare(name, network): name for name, _ in network.named_modules()}
    tensors = {}
    trained_as = {}  # by each adapted module's name here, its name in training
    for key, tensor in peft.load_peft_weights(folder, device="cpu").items():
        is_lora = ".lora_" in key
        path, separator, leaf = key.partition(".lora_") if is_lora else key.rpartition(".")
        bare_path = _bare(path, network)
        name = modules.get(bare_path)
        if name is None:
            if bare_path.split(".")[0] not in HEADS and not is_dropped(network, key):
                raise _misfit_error(checkpoint, key)
        elif is_lora:
            tensors[name + separator + leaf] = tensor
            trained_as[name] = path.removeprefix("base_model.model.")
        else:  # a layer that was trained whole
            _replace_parameter(network.get_submodule(name), leaf, tensor, checkpoint, key)
    if not trained_as and getattr(network, "dropped_layers", None):  # it adapts only layers that the job doesn't reach
        return
    _retarget(config, trained_as)
    _inject(network, config, tensors, checkpoint)
    # Half precision would round a small update away. DoRA reads the base's weights, which faster kernels rearrange.
    if precision == "fp32" or (config.use_dora and precision != "nf4"):
        for name in trained_as:
            network.get_submodule(name).merge()
            network.set_submodule(name, network.get_submodule(name).get_base_layer())


def _replace_parameter(layer: Any, leaf: str, tensor: "torch.Tensor", checkpoint: "Checkpoint", key: str) -> None:
    import torch

    old: Any = getattr(layer, leaf, None)
    if getattr(old, "shape", None) != tensor.shape:
        raise _misfit_error(checkpoint, key)
    setattr(layer, leaf, torch.nn.Parameter(tensor.to(old), requires_grad=False))


def _retarget(config: Any, trained_as: dict[str, str]) -> None:
    """Make a LoRA config name exactly these modules, each with the rank and alpha that it was trained with."""
    from peft.utils.other import get_pattern_key

    def by_module(pattern: dict[str, Any], default: Any) -> dict[str, Any]:
        return {name: pattern.get(get_pattern_key(pattern, old), default) for name, old in trained_as.items()}

    config.target_modules = "|".join(trained_as)
    config.rank_pattern = by_module(config.rank_pattern, config.r)
    config.alpha_pattern = by_module(config.alpha_pattern, config.lora_alpha)
    config.task_type = None
    config.modules_to_save = None
    config.layers_to_transform = None
    config.exclude_modules = None


def _inject(network: Any, config: Any, tensors: "dict[str, torch.Tensor]", checkpoint: "Checkpoint") -> None:
    """Add LoRA layers to the network, and fill them with `tensors`."""
    import peft

    peft.inject_adapter_in_model(config, network)
    report = peft.set_peft_model_state_dict(network, tensors)
    unfilled = [key for key in report.missing_keys if ".lora_" in key]
    if misfits := [*report.unexpected_keys, *unfilled]:
        raise _misfit_error(checkpoint, misfits[0])
    if config.use_dora:
        for module in network.modules():
            module.support_avx512bf16_for_cpu = False  # or bitsandbytes rearranges the weights that DoRA reads


def _bare(path: str, network: Any) -> str:
    """A module's path without the levels that depend on the class that wraps it."""
    return ".".join(level for level in path.split(".") if level not in {*WRAPPERS, network.base_model_prefix})


def _misfit_error(checkpoint: "Checkpoint", key: str) -> ModelError:
    return ModelError(
        f"The adapter {checkpoint.adapter} doesn't fit {checkpoint.source}: {key} is missing or has no place. "
        "Name its base model with --weights."
    )
