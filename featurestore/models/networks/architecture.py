"""What follows from a checkpoint's architecture: the class that loads it, its body, and its length limit."""

import dataclasses
import inspect
import re
import sys
from typing import Any, get_args

import transformers

from featurestore.errors import InputError
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.loading import load_tokenizer, skeleton
from featurestore.models.recipe import MOST_TOKENS

LIMIT_FIELDS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
# Names of the learned vectors that an image tower adds to its patches, and of those among them that stand first.
LEARNED_TOKENS = re.compile(r"(?<!mask)_tokens?$|class_embedding$|latents$")
LEADING_TOKENS = re.compile(r"(cls|reg|register|dist|distillation)_tokens?$|class_embedding$")


def network_class(checkpoint: Checkpoint, config: Any) -> Any:
    """The class to load: `AutoModel` if the checkpoint holds that, bare or under a head, or else the one it names.

    An encoder that was saved without its decoder is of the second kind.
    """
    named = named_class(config)
    if named is None:
        return transformers.AutoModel
    usual = transformers.MODEL_MAPPING.get(type(config), ())
    if named is usual:
        return transformers.AutoModel
    whole = skeleton(checkpoint, config, named)
    if any(isinstance(part, usual) for part in (whole, *whole.children())):
        return transformers.AutoModel
    if hasattr(named, "decide"):  # a decision model's own `from_pretrained` can't report which tensors it read
        plain = vars(transformers.PreTrainedModel)["from_pretrained"]
        return type(named.__name__, (named,), {"from_pretrained": plain, "__module__": named.__module__})
    return named


def named_class(config: Any) -> Any:
    """The class of transformers' own that the config names in `architectures`, if any."""
    if not config.architectures or getattr(config, "auto_map", None):
        return None
    name = config.architectures[0]
    named = getattr(transformers, name, None)
    if named is None and (usual := transformers.MODEL_MAPPING.get(type(config), None)):
        named = getattr(sys.modules[usual.__module__], name, None)  # encoders such as Marian's aren't exported
    if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
        return None
    return named if getattr(named, "config_class", None) is type(config) else None


def without_head(network: Any) -> Any:
    """The model inside a task's class: `AutoModel`'s, or one further in if that gives no states."""
    while network.base_model is not network and isinstance(network.base_model, transformers.PreTrainedModel):
        is_usual = isinstance(network, transformers.MODEL_MAPPING.get(type(network.config), ()))
        if getattr(network.config, "auto_map", None) or (is_usual and gives_states(network)):
            break
        network = network.base_model
    return network


def gives_states(network: Any) -> bool:
    """False if a network declares an output, and that has no state for each position."""
    declared = inspect.signature(network.forward).return_annotation
    outputs = [output for output in get_args(declared) or [declared] if dataclasses.is_dataclass(output)]
    return not outputs or any("last_hidden_state" in output.__dataclass_fields__ for output in outputs)


def text_config(config: Any) -> Any:
    """The config of the network that reads the tokens: of an encoder-decoder, the encoder's."""
    encoder = getattr(config, "encoder", None)
    return (encoder if isinstance(encoder, transformers.PreTrainedConfig) else config).get_text_config()


def token_limit(checkpoint: Checkpoint, config: Any) -> int:
    """The longest row that the text model has positions for, or else the tokenizer's limit."""
    text = text_config(config)
    positions = next(filter(None, (getattr(text, name, None) for name in LIMIT_FIELDS)), 0)
    if positions <= 0:
        return min(load_tokenizer(checkpoint).model_max_length, MOST_TOKENS)
    # A position table with a padding row, as RoBERTa's has, starts counting after that row.
    reserved = [
        module.padding_idx + 1
        for name, module in skeleton(checkpoint, config, network_class(checkpoint, config)).named_modules()
        if "position" in name and _is_padded_table(module) and len(module.weight) == positions
    ]
    return positions - max(reserved, default=0)


def count_leading_tokens(checkpoint: Checkpoint, config: Any, loader: Any) -> int:
    """How many class and register tokens an image tower puts before its patches, from their own weights."""
    tower = skeleton(checkpoint, config, loader).get_encoder("image")
    weights = {name: weight for name, weight in tower.named_parameters() if "head." not in name}
    tokens = {name: weight for name, weight in weights.items() if LEARNED_TOKENS.search(name)}
    has_queries = config.is_encoder_decoder or hasattr(config, "num_queries")
    has_several_towers = len({name.rpartition(".")[2] for name in tokens}) < len(tokens)
    if has_queries or has_several_towers or not all(map(LEADING_TOKENS.search, tokens)):
        raise InputError(f"The output of {checkpoint.source} is not a vector for each patch. Use the 'mean' view.")
    return sum(weight.shape[:-1].numel() for weight in tokens.values())


def _is_padded_table(module: Any) -> bool:
    return getattr(module, "padding_idx", None) is not None and hasattr(module, "weight")
