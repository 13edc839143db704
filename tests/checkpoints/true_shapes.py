"""Write a preset's checkpoint with random weights, in its published layout."""

import argparse
import copy
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from safetensors.torch import save_file

from tests.checkpoints.configs import config_of, shallow
from tests.checkpoints.processors import write_processor

Shapes = dict[str, tuple[int, ...]]
SHARD = 1 << 29  # elements, so that about 1 GB is in memory at a time
NOISE = 1_000_003  # values drawn for a tensor; a larger one repeats them, and a prime keeps its rows distinct
CLASSES = {
    "mistral": "MistralForCausalLM",
    "gemma": "GemmaForCausalLM",
    "llama": "LlamaForCausalLM",
    "idefics2": "Idefics2ForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "paligemma": "PaliGemmaForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "clip": "CLIPModel",
    "siglip": "SiglipModel",
    "bert": "BertModel",
}
# transformers has moved these modules since the checkpoints were published.
PUBLISHED_NAMES = {
    "paligemma": {
        "model.language_model.": "language_model.model.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    },
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
}
PUBLISHED_NAMES["llava"] = PUBLISHED_NAMES["paligemma"] | {"lm_head.": "language_model.lm_head."}


def write_checkpoint(preset: str, folder: str | Path, tiny: bool = False, depth: int | None = None) -> Path:
    """Fill `folder`, which then serves as `--model PRESET --weights FOLDER`. Works offline."""
    folder = Path(folder)
    config = write_config(preset, folder, tiny, depth)
    pickled = preset == "qwen-vl"
    dtype = torch.float16 if preset.endswith("int4") else torch.bfloat16
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    shards = list(sharded(tensor_shapes(config), 50_000 if tiny else SHARD))
    index = {}
    generator = torch.Generator().manual_seed(0)
    for number, shapes in enumerate(shards, 1):
        file = folder / f"{stem}-{number:05}-of-{len(shards):05}.{suffix}"
        tensors = {name: _random(name, shape, dtype, config, generator) for name, shape in shapes.items()}
        if pickled:
            torch.save(tensors, file)
        else:
            save_file(tensors, file, {"format": "pt"})
        index |= dict.fromkeys(shapes, file.name)
        del tensors
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def write_config(preset: str, folder: Path, tiny: bool = False, depth: int | None = None) -> dict[str, Any]:
    """Everything but the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    config = shallow(config_of(preset, tiny), depth) if depth else config_of(preset, tiny)
    write_processor(config, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return config


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    kind = config["model_type"]
    if kind == "qwen":
        return _qwen_shapes(config)
    with torch.device("meta"):
        model = getattr(tf, CLASSES[kind])(tf.AutoConfig.for_model(**copy.deepcopy(config)))
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for new, old in PUBLISHED_NAMES.get(kind, {}).items():
        shapes = {name.replace(new, old): shape for name, shape in shapes.items()}
    return shapes


def sharded(shapes: Shapes, elements: int) -> Iterator[Shapes]:
    shard: Shapes = {}
    for name, shape in shapes.items():
        if shard and sum(map(math.prod, [shape, *shard.values()])) > elements:
            yield shard
            shard = {}
        shard[name] = shape
    yield shard


def _qwen_shapes(config: dict[str, Any]) -> Shapes:
    width = config["hidden_size"]
    inner = config["intermediate_size"] // 2
    words = config["vocab_size"]
    group = config.get("quantization_config", {}).get("group_size")
    linears = {"attn.c_attn": (3 * width, width), "attn.c_proj": (width, width), "mlp.c_proj": (width, inner)}
    linears |= {"mlp.w1": (inner, width), "mlp.w2": (inner, width)}
    block: Shapes = {"ln_1.weight": (width,), "ln_2.weight": (width,), "attn.c_attn.bias": (3 * width,)}
    for name, (out, inputs) in linears.items():
        parts: Shapes = {"weight": (out, inputs)}
        if group:
            parts = dict(qweight=(inputs // 8, out), qzeros=(inputs // group, out // 8), scales=(inputs // group, out))
            parts |= dict(g_idx=(inputs,), bias=(out,))
        block |= _under(name, parts)
    shapes: Shapes = {"wte.weight": (words, width), "ln_f.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= _under(f"h.{index}", block)
    if "visual" in config:
        shapes |= _under("visual", _qwen_visual_shapes(config["visual"]))
    return _under("transformer", shapes) | {"lm_head.weight": (words, width)}


def _qwen_visual_shapes(visual: dict[str, Any]) -> Shapes:
    def biased(weights: Shapes) -> Shapes:
        named = {f"{name}weight": shape for name, shape in weights.items()}
        return named | {f"{name}bias": shape[:1] for name, shape in weights.items()}

    width = visual["width"]
    out = visual["output_dim"]
    patch = visual["patch_size"]
    slots = visual.get("n_queries", 256)
    inner = int(width * visual["mlp_ratio"])
    block = {"ln_1.": (width,), "ln_2.": (width,), "mlp.c_fc.": (inner, width), "mlp.c_proj.": (width, inner)}
    block |= {"attn.in_proj.": (3 * width, width), "attn.out_proj.": (width, width)}
    pool = biased({"ln_q.": (out,), "ln_kv.": (out,), "attn.in_proj_": (3 * out, out), "attn.out_proj.": (out, out)})
    pool |= {"query": (slots, out), "pos_embed": (slots, out), "kv_proj.weight": (out, width)}
    shapes = {"conv1.weight": (width, 3, patch, patch), "positional_embedding": (256, width), "proj": (out, out)}
    shapes |= biased({"ln_pre.": (width,), "ln_post.": (out,)}) | _under("attn_pool", pool)
    for index in range(visual["layers"]):
        shapes |= _under(f"transformer.resblocks.{index}", biased(block))
    return shapes


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _random(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, config: dict[str, Any], generator: torch.Generator
) -> torch.Tensor:
    """Sized so that states stay near 1 at any width, as half precision needs."""
    count = math.prod(shape)
    leaf = name.rpartition(".")[2]
    drawn = (min(count, NOISE),)
    if leaf == "g_idx":
        return torch.arange(count, dtype=torch.int32) // config["quantization_config"]["group_size"]
    if leaf == "qzeros":
        return torch.full(shape, 0x77777777, dtype=torch.int32)
    if re.search(r"\.h\.\d+\.(attn\.c_proj|mlp\.\w+)\.bias", name):  # GPTQ's packer adds these
        return torch.zeros(shape, dtype=dtype)
    if leaf == "qweight":
        noise = torch.randint(-(2**31), 2**31, drawn, dtype=torch.int32, generator=generator)
    elif leaf == "scales":
        noise = ((1 + torch.rand(drawn, generator=generator)) / (8 * config["hidden_size"] ** 0.5)).to(dtype)
    else:
        spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        is_norm = len(shape) == 1 and leaf == "weight"
        noise = (torch.randn(drawn, generator=generator) * spread + is_norm).to(dtype)
    return noise.repeat(-(-count // NOISE)).resize_(shape)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("folder")
    parser.add_argument("--tiny", action="store_true")
    print(write_checkpoint(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    main()
