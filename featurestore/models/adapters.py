"""A PEFT LoRA folder as a model: which base it adapts, and how it joins that base's network."""

from collections.abc import Iterable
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
    return Path(source).is_absolute() and (Path(source) / CONFIG).is_file() and not Path(source, "config.json").exists()


def adapter_identity(folder: str, rehash: bool = False) -> str:
    """What a recipe calls this adapter."""
    config, *weights = file_digests([str(Path(folder) / name) for name in (CONFIG, *WEIGHTS)], rehash=rehash)
    if not (config and any(weights)):
        raise ModelError(f"{folder} lacks {CONFIG} or {WEIGHTS[0]}. Name the adapter's place with --weights.")
    return "xxh3:" + xxhash.xxh3_128_hexdigest(config + b"".join(filter(None, weights)))


def apply_adapter(network: Any, checkpoint: "Checkpoint", precision: str) -> None:
    """Every tensor must find its place, but for those of a task's head that isn't loaded."""
    import torch

    from featurestore.models.quantization.nf4 import import_bitsandbytes

    import_bitsandbytes()
    import peft
    from peft.utils.other import get_pattern_key

    folder = str(checkpoint.adapter)
    config: Any = peft.PeftConfig.from_pretrained(folder)
    if config.peft_type != "LORA" or config.alora_invocation_tokens:
        raise ModelError(f"{folder} is not a plain LoRA adapter. Merge it with merge_and_unload(), and save that.")
    modules = {_bare(name, network): name for name, _ in network.named_modules()}
    tensors = {}
    ranks = {}
    alphas = {}
    for key, tensor in peft.load_peft_weights(folder, device="cpu").items():
        path, lora, leaf = key.partition(".lora_") if ".lora_" in key else key.rpartition(".")
        if (name := modules.get(_bare(path, network))) is None:
            _check_placed(checkpoint, [] if _bare(path, network).split(".")[0] in HEADS else [key])
        elif lora == ".":  # a layer that was trained whole
            layer = network.get_submodule(name)
            old = getattr(layer, leaf, None)
            _check_placed(checkpoint, [] if getattr(old, "shape", None) == tensor.shape else [key])
            setattr(layer, leaf, torch.nn.Parameter(tensor.to(old), requires_grad=False))
        else:
            tensors[name + lora + leaf] = tensor
            trained_as = path.removeprefix("base_model.model.")
            ranks[name] = config.rank_pattern.get(get_pattern_key(config.rank_pattern, trained_as), config.r)
            alphas[name] = config.alpha_pattern.get(
                get_pattern_key(config.alpha_pattern, trained_as), config.lora_alpha
            )
    config.target_modules = "|".join(ranks)
    config.rank_pattern = ranks
    config.alpha_pattern = alphas
    config.task_type = config.modules_to_save = config.layers_to_transform = config.exclude_modules = None
    _inject(network, config, tensors, checkpoint)
    # Half precision would round a small update away. DoRA reads the base's weights, which faster kernels rearrange.
    if precision == "fp32" or (config.use_dora and precision != "nf4"):
        for name in ranks:
            network.get_submodule(name).merge()
            network.set_submodule(name, network.get_submodule(name).get_base_layer())


def _inject(network: Any, config: Any, tensors: "dict[str, torch.Tensor]", checkpoint: "Checkpoint") -> None:
    import peft

    peft.inject_adapter_in_model(config, network)
    report = peft.set_peft_model_state_dict(network, tensors)
    _check_placed(checkpoint, [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)])
    for module in network.modules() if config.use_dora else ():
        module.support_avx512bf16_for_cpu = False  # bitsandbytes' own rearranging


def _bare(path: str, network: Any) -> str:
    return ".".join(part for part in path.split(".") if part not in {*WRAPPERS, network.base_model_prefix})


def _check_placed(checkpoint: "Checkpoint", strays: Iterable[str]) -> None:
    if stray := next(iter(strays), None):
        raise ModelError(
            f"The adapter {checkpoint.adapter} doesn't fit {checkpoint.source}: {stray} is missing or has no place. "
            "Name its base model with --weights."
        )
