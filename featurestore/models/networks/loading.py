"""Loading checkpoints through transformers, strictly: a weight that didn't arrive is an error."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from tokenizers import normalizers

from featurestore.errors import ModelError
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.adapters import apply_adapter
from featurestore.models.networks.depth import is_dropped, stopping_at
from featurestore.models.networks.memory import check_fit
from featurestore.models.precision import compute_dtype, obstacle
from featurestore.models.quantization.nf4 import import_bitsandbytes, nf4_config
from featurestore.models.quantization.quantizer import RowScaledConfig
from featurestore.models.recipe import Recipe
from featurestore.models.traits import Tower
from featurestore.util.switches import Switch

# Modules that no view reads, which checkpoints of other tasks omit.
UNREAD = ("pooler.", "embeddings.mask_token")


class MismatchError(ModelError):
    """A checkpoint's tensors don't fit the network that was built for them."""


def pretrained(loader: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """Call a transformers class's `from_pretrained` on the checkpoint, quietly."""
    with quiet():
        return loader.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code, **options)


def load_config(checkpoint: Checkpoint) -> Any:
    return pretrained(transformers.AutoConfig, checkpoint)


def load_tokenizer(checkpoint: Checkpoint, lowercase: bool = False) -> Any:
    """The checkpoint's tokenizer. With `lowercase`, it lowercases all but control tokens."""
    tokenizer = pretrained(transformers.AutoTokenizer, checkpoint)
    # Without its files, a tokenizer class loads with an empty vocabulary and turns all text into one token.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ModelError(f"{checkpoint.source} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    if lowercase:
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def load_network(
    checkpoint: Checkpoint,
    config: Any,
    recipe: Recipe,
    device: torch.device,
    loader: Any = transformers.AutoModel,
    read_tensors: Callable[[Checkpoint, Any], dict[str, torch.Tensor]] | None = None,
    depth: int | None = None,
) -> Any:
    """The network in the recipe's precision. Tensors go to the device, and are quantized, one at a time.

    `read_tensors` is for checkpoints whose tensors transformers can't place by itself.
    With a `depth`, the layers after that one are neither built nor read.
    """
    if problem := obstacle(recipe.precision, device):
        raise ModelError(f"{problem}.")
    if depth is not None:
        whole = skeleton(checkpoint, config, loader)
        config = config if isinstance(config, type(whole.config)) else config.get_text_config()
        loader = stopping_at(depth, type(whole), both_towers=recipe.family == "dual")
    check_fit(checkpoint.source, skeleton(checkpoint, config, loader), recipe, device)
    files = checkpoint.weight_files()
    options = _quantization(config, recipe) | {
        "config": config,
        "dtype": compute_dtype(recipe.precision),
        "device_map": device,
        "use_kernels": False,  # or transformers fetches code from the hub to run in place of its own layers
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # so that they are reported below, by name
    }
    if read_tensors:
        with quiet():
            network, report = loader.from_pretrained(None, state_dict=read_tensors(checkpoint, config), **options)
    else:
        network, report = pretrained(loader, checkpoint, use_safetensors=files[0].suffix == ".safetensors", **options)
    missing = [name for name in report["missing_keys"] if not name.startswith(UNREAD)]
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    unexpected = [name for name in report["unexpected_keys"] if not is_dropped(network, name)]
    check_tensors(checkpoint, [*missing, *misshapen], _inside(network, unexpected))
    if checkpoint.adapter:
        apply_adapter(network, checkpoint, recipe.precision)
    return network.eval().requires_grad_(False)


def skeleton(checkpoint: Checkpoint, config: Any, loader: Any = transformers.AutoModel) -> Any:
    """The network on the meta device: every shape, and no weights."""
    with quiet(), torch.device("meta"):
        if issubclass(loader, transformers.PreTrainedModel):
            return loader(copy.deepcopy(config))
        return loader.from_config(copy.deepcopy(config), trust_remote_code=checkpoint.trust_remote_code)


def check_tensors(checkpoint: Checkpoint, missing: Iterable[str], unused: Iterable[str]) -> None:
    """Refuse a checkpoint with tensors that are missing, misshapen or unused."""
    for problem, names in (("are missing or misshapen", sorted(missing)), ("have no place", sorted(unused))):
        if names:
            raise MismatchError(
                f"{checkpoint.source} doesn't match its config: {len(names)} of its tensors {problem}, such as "
                f"{names[0]}. Its vectors would be wrong, so fetch or save it again."
            )


def tower_of(config: Any) -> Tower:
    """Depth and width, as far as the config gives them. Models in stages have no numbered layers."""
    staged = hasattr(config, "depths")
    widths = getattr(config, "hidden_sizes", None) or [getattr(config, "num_features", 0)]
    width = getattr(config, "hidden_size", None) or widths[-1]
    depth = getattr(config, "num_hidden_layers", 0)
    return Tower(depth if isinstance(depth, int) and not staged else 0, width)


def _inside(network: Any, unexpected: Iterable[str]) -> list[str]:
    """Of the tensors that found no place, those that belong to the network itself and not to a task's head."""
    children = {name for name, _ in network.named_children()}
    if (timm_model := getattr(network, "timm_model", None)) is not None:
        classifiers = timm_model.pretrained_cfg["classifier"]
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        heads = tuple(f"timm_model.{name.partition('.')[0]}." for name in classifiers)
        return [name for name in unexpected if not name.startswith(heads)]
    paths = {name: name.removeprefix(f"{network.base_model_prefix}.").split(".") for name in unexpected}
    return [name for name, path in paths.items() if children & {path[0], name.split(".")[0]} and "lm_head" not in path]


def _quantization(config: Any, recipe: Recipe) -> dict[str, Any]:
    """The loader's options that quantize as the recipe says."""
    if recipe.precision == "nf4":
        import_bitsandbytes()
    if saved := getattr(config, "quantization_config", None):
        saved["bnb_4bit_compute_dtype"] = "bfloat16"  # as every NF4 recipe says
        return {}
    if recipe.precision in ("int8", "fp8"):
        return {"quantization_config": RowScaledConfig(recipe.precision, recipe.unquantized)}
    return {"quantization_config": nf4_config(recipe.unquantized)} if recipe.precision == "nf4" else {}


@Switch
@contextmanager
def quiet(_: int) -> Iterator[None]:
    """Hide transformers' load report and bars: what matters in them becomes an error here."""
    logs = transformers.utils.logging
    level = logs.get_verbosity()
    bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()
