"""A tiny random checkpoint of any architecture, with a tokenizer and processors that fit it."""

import functools
import inspect
import itertools
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import torch
import transformers as tf
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.checkpoints.processors import PARTS, byte_level, gemma_tokenizer
from tests.conformance.architectures import published_class
from tests.conformance.shrinking import VOCABULARY, Size, shrunk

ADJUSTMENTS = tomllib.loads(Path(__file__).with_name("adjustments.toml").read_text())
MOST_PARAMETERS = 45_000_000
SMALL_SIDE = 64  # pixels, for a model that takes any size
CHAT = "{% for message in messages %}User: " + PARTS + "\n{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
TOKEN_ID = re.compile(r"(\w+?)_(token_id|token_index|id)")


class TooLargeError(Exception):
    """The shrinking rule missed what makes this architecture large."""


def adjustments_for(model_type):
    """What the general rules can't know of an architecture. A table's name is a pattern."""
    matching = (table for pattern, table in ADJUSTMENTS.items() if re.fullmatch(pattern, model_type))
    return functools.reduce(merged, matching, {})


def sizes_for(model_type, kind):
    """The sizes to try, the smallest first. A processor's defaults count on its tower's own image size."""
    if "width" in (adjusted := adjustments_for(model_type)):
        return [Size(adjusted["width"] or None, adjusted.get("small_images", kind in ("image", "dual")))]
    small = [False] if kind in ("text", "joint") else [True, False]
    widths = (64, 128, 256, None) if kind in ("text", "joint") else (64, None)
    return [Size(width, small_images) for width in widths for small_images in small]


def write_checkpoint(model_type, kind, size, folder):
    """Save a checkpoint. Gives its network's class."""
    adjusted = adjustments_for(model_type)
    network_class = getattr(tf, adjusted["class"]) if "class" in adjusted else published_class(model_type)
    config_class = tf.CONFIG_MAPPING[model_type]
    defaults = config_class(**adjusted.get("defaults", {})).to_dict()
    config = merged(shrunk(defaults, size, short=kind in ("text", "dual")), adjusted.get("config", {}))
    processor = _processor(model_type, kind, config, size, adjusted)
    if kind != "image":
        config = _with_token_ids(config, processor, adjusted.get("ids", {}), itertools.count(VOCABULARY - 64))
    if "vocabulary_map" in config:
        config["vocabulary_map"] = processor.tokenizer.get_vocab()
    config = config_class.from_dict(config)
    with torch.device("meta"):
        count = network_class(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise TooLargeError(f"it still has {count:,} parameters")
    _random_network(network_class, config).save_pretrained(folder)
    for part in processor if isinstance(processor, list) else [processor]:
        part.save_pretrained(folder)
    return network_class


def merged(config, changes):
    """A config's dict with these changes, in which "none" stands for None."""
    result = dict(config)
    for name, value in changes.items():
        if isinstance(value, dict):
            result[name] = merged(result.get(name) or {}, value)
        else:
            result[name] = None if value == "none" else value
    return result


@torch.no_grad()
def _random_network(network_class, config):
    """Noise is added to every weight, since small or zero initial values would hide a wrong position or mask."""
    torch.manual_seed(0)
    network = network_class(config).float().eval()
    for weight in network.parameters():
        if weight.is_floating_point():
            gain = 1.2 if weight.ndim == 4 else 0.5  # or a deep stack of convolutions forgets its input
            spread = gain * weight[0].numel() ** -0.5 if weight.ndim > 1 and weight.numel() else 0.05
            weight += spread * torch.randn_like(weight)
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with suppress(Exception):  # their statistics are set from one batch, where the network takes bare pixels
            network(pixel_values=torch.rand(4, 3, SMALL_SIDE, SMALL_SIDE))
    return network


def _processor(model_type, kind, config, size, adjusted):
    """A processor, or a list of a tokenizer and an image processor, or one of those."""
    tokenizer = gemma_tokenizer() if adjusted.get("tokenizer") == "gemma" else byte_level(wrap="<s> $A </s>")
    if kind == "text":
        return tokenizer
    relative = adjusted.get("like", model_type)
    images = _image_processor(relative, config, size, adjusted)
    name = adjusted.get("processor_class") or _of_family(PROCESSOR_MAPPING_NAMES, relative)
    if kind == "image":
        return images
    if kind == "dual" or not name:
        return [tokenizer, images]
    processor_class = getattr(tf, name)
    parts = {
        part: _part(part, relative, processor_class, images, adjusted) for part in processor_class.get_attributes()
    }
    wanted = inspect.signature(processor_class.__init__).parameters
    known = _vision_config(config) | config
    settings = {name: known[name] for name in wanted if name not in parts and known.get(name) is not None}
    if "num_additional_image_tokens" in wanted and "clip" in _vision_config(config).get("model_type", ""):
        settings["num_additional_image_tokens"] = 1
    processor = processor_class(**parts, **settings | adjusted.get("processor", {}))
    if placeholder := adjusted.get("placeholder", getattr(processor, "image_token", None)):
        processor.chat_template = CHAT.replace("IMAGE", str(placeholder))
    return processor


def _part(name, model_type, processor_class, images, adjusted):
    if "tokenizer" in name:
        return gemma_tokenizer() if adjusted.get("tokenizer") == "gemma" else _tokenizer_for(processor_class, adjusted)
    if "image" in name:
        return images
    if "video" in name:
        family = processor_class.__name__.removesuffix("Processor")
        name = adjusted.get("videos_class", f"{family}VideoProcessor")
        return getattr(tf, name, tf.Qwen2VLVideoProcessor)(**adjusted.get("videos", {}))
    return getattr(tf, _of_family(FEATURE_EXTRACTOR_MAPPING_NAMES, model_type) or "WhisperFeatureExtractor")()


def _tokenizer_for(processor_class, adjusted):
    """One with every control token that the processor's source spells, or asks its tokenizer for."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source))
    names -= {"bos_token", "eos_token", "pad_token", "add_bos_token", "add_eos_token", *adjusted.get("no_tokens", ())}
    tokenizer = byte_level(
        {name: f"<{name}>" for name in sorted(names)} | adjusted.get("named_tokens", {}), wrap="<s> $A"
    )
    spelled = re.findall(r"""(?<=["'>}])<[^"'\s{}<>]{1,40}>|(?<=")\[[A-Z_]+\](?=")""", source)
    spelled += re.findall(r'_(?:token|TOKEN) = "([^"{}]+)"', source)
    codes = [adjusted["codes"].format(code) for code in range(*adjusted["code_range"])] if "codes" in adjusted else []
    tokenizer.add_tokens(sorted({*spelled, *codes, *adjusted.get("tokens", ())}), special_tokens=True)
    return tokenizer


def _image_processor(model_type, config, size, adjusted):
    """The architecture's own, or that of the model it is a part of, set to the config's image size."""
    backends = _of_family(IMAGE_PROCESSOR_MAPPING_NAMES, model_type) or IMAGE_PROCESSOR_MAPPING_NAMES["vit"]
    processor_class = getattr(tf, adjusted.get("images_class") or backends.get("pil") or backends["torchvision"])
    if processor_class is tf.TimmWrapperImageProcessor:
        return []  # it is read from the config
    vision = _vision_config(config)
    default = processor_class()
    fields = {
        "patch_size": "patch_size",
        "merge_size": "spatial_merge_size",
        "temporal_patch_size": "temporal_patch_size",
    }
    settings = {
        name: vision[field]
        for name, field in fields.items()
        if type(vision.get(field)) is type(getattr(default, name, None)) is int
    }
    side = vision.get("image_size") or (SMALL_SIDE if size.small_images else None)
    if isinstance(side, list | tuple):
        side = side[0] if side[0] == side[1] else None
    if getattr(default, "max_patches", None) == 12:  # tiles
        settings["max_patches"] = 2
    edges = {name for name, value in dict(getattr(default, "size", None) or {}).items() if value}
    if type(side) is int and "merge_size" not in processor_class.valid_kwargs.__annotations__:
        square = {"height": side, "width": side}
        settings |= {name: square for name in ("crop_size", "pad_size") if getattr(default, name, None)}
        if edges and (size.small_images or edges in ({"height", "width"}, {"shortest_edge"})):
            settings["size"] = dict.fromkeys(edges, side)
    return processor_class(**settings | adjusted.get("images", {}))


def _of_family(mapping, model_type):
    """A mapping's entry for this type, or for another that is defined in the same module."""
    module = model_type_to_module_name(model_type)
    relatives = (entry for other, entry in mapping.items() if model_type_to_module_name(other) == module)
    return mapping.get(model_type) or next(relatives, None)


def _vision_config(config):
    return config.get("vision_config") or config.get("encoder") or config


def _with_token_ids(config, processor, spellings, spare):
    """The config with the tokenizer's ids. A token that the processor doesn't know gets a spare one."""
    holder = processor[0] if isinstance(processor, list) else processor
    tokenizer = getattr(holder, "tokenizer", holder)
    result = dict(config)
    for name, value in config.items():
        if isinstance(value, dict):
            result[name] = _with_token_ids(value, processor, spellings, spare)
        elif found := TOKEN_ID.fullmatch(str(name)):
            token = f"{found[1]}_token"
            spelled = spellings.get(name) or getattr(holder, token, None)
            known = None if name in spellings else getattr(holder, f"{token}_id", None)
            if known is None:
                known = tokenizer.get_vocab().get(str(spelled), getattr(tokenizer, f"{token}_id", None))
            if known is not None:
                result[name] = known
            elif type(value) is int and value >= 256:
                result[name] = next(spare)
    return result
