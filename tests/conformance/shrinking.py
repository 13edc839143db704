"""One rule that makes any config tiny. It goes by the names of fields, and keeps every kind of layer."""

import re
from typing import NamedTuple

VOCABULARY = 1024
POSITIONS = 96
WINDOW = 16
LAYERS = 2
HEADS = 2

DEPTH = re.compile(r"(num_(\w+_)?layers|n_layers?|(encoder_|decoder_|resampler_)?(layers|depth)|num_blocks)")
WIDTH = re.compile(
    r"(?!.*head_)(\w+_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim"
    r"|projection_dim|output_dim|out_dim|intermediate_size|intermediate_dim|ffn_dim|mlp_dim|d_ff|d_inner|n_inner"
    r"|feedforward_dim|dim_feedforward|lru_width|projector_input_dim|adapter_in_dim|d_latents|projection_size|word_embed_proj_dim|output_proj_dims|adapter_input_size)(_mlp|_global)?|dim|dff"
)
LIMITS = {
    r"(\w+_)?(heads|n_head|num_query_groups)": HEADS,
    r"\w*(experts_per_tok|experts_per_token|moe_k|moe_top_?k|top_k_experts|moe_active\w*)": 2,
    r"(?!.*shared)\w*(experts|expert_num)": 4,
    r"n_groups?|topk_group|num_expert_group|num_res_blocks|mamba_n_groups|first_k_dense_replace": 1,
    r"\w*lora_rank|\w*(chunk_size|d_state|state_size|sliding_window|sliding_window_size|local_attention)": WINDOW,
    r"base_channels": 32,
    r"attention_window|index_topk|num_queries|num_denoising": WINDOW,
    r"\w*vocab_size\w*|\w*_vocab|codebook_size|num_embeddings": VOCABULARY,
}
# For fields whose default, None, doesn't build.
FILLED = dict(vocab_size=VOCABULARY, num_key_value_heads=HEADS, n_routed_experts=4, num_experts_per_tok=2)
FILLED |= dict(n_shared_experts=1, n_group=1, topk_group=1)
LENGTH = re.compile(r"max_(encoder_)?position_embeddings|n_positions|max_seq_len")
LAYER_NUMBERS = re.compile(r"\w*(_indexes|_indices|_layers|_layer|layer_ids?|layers_idx)")


class Size(NamedTuple):
    """How far to shrink."""

    width: int | None  # of every state. None leaves the widths and the heads as they are
    small_images: bool = True


def shrunk(config, size, short=False):
    """A config's dict, tiny. With `short`, it also has few positions."""
    is_staged = any(isinstance(config.get(name), list | tuple) for name in ("depths", "hidden_sizes"))
    tiny = {}
    for name, value in config.items():
        if isinstance(value, dict) and not name.startswith("rope") and all(isinstance(key, str) for key in value):
            tiny[name] = shrunk(value, size, short)
        elif type(value) is int and not is_staged:
            tiny[name] = _shrunk_number(name, value, size, short)
        else:
            tiny[name] = FILLED.get(name) if value is None else value
    if tiny.get("head_dim", 0) is None and size.width:
        tiny["head_dim"] = size.width // HEADS
    if is_staged:
        return tiny | {"depths": [min(depth, LAYERS) for depth in tiny["depths"]]} if tiny.get("depths") else tiny
    if 0 < (config.get("num_key_value_heads") or 0) < (config.get("num_attention_heads") or 0) and size.width:
        tiny["num_key_value_heads"] = 1
    if size.small_images and type(config.get("image_size")) is type(config.get("patch_size")) is int:
        tiny["image_size"] = min(config["image_size"], 8 * config["patch_size"])
    return _with_few_layers(tiny)


def _shrunk_number(name, value, size, short):
    if name == "vocab_size":
        return VOCABULARY
    if LENGTH.fullmatch(name):
        return min(value, POSITIONS) if short else value
    if not size.width and name.endswith(("heads", "n_head")):
        return value
    if size.width and WIDTH.fullmatch(name) and value > 0:
        return size.width
    if size.width and name in ("mamba_d_head", "mamba_head_dim", "mamba_headdim"):
        return size.width  # two heads of an expanded state
    if size.width and name == "mamba_d_ssm":
        return HEADS * size.width
    return min([value, *(limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name))])


def _with_few_layers(config):
    """Keep the first layers, and the first of each further kind."""
    depths = {name: value for name, value in config.items() if DEPTH.fullmatch(name) and type(value) is int}
    depth = max(depths.values(), default=0)
    if depth <= LAYERS:
        return config
    by_layer = {name: value for name, value in config.items() if isinstance(value, list) and len(value) == depth}
    own = {int(layer): fields for layer, fields in (config.get("per_layer_config") or {}).items()}
    kinds = [repr([own.get(layer), *(values[layer] for values in by_layer.values())]) for layer in range(depth)]
    outputs = len(config.get("out_indices") or ())  # a backbone's
    kept = sorted({*range(max(LAYERS, outputs)), *map(kinds.index, kinds)})[: 3 * LAYERS]
    tiny = config | {name: len(kept) if value == depth else min(value, LAYERS) for name, value in depths.items()}
    tiny |= {name: [values[layer] for layer in kept] for name, values in by_layer.items()}
    for name, numbers in config.items():
        is_list = isinstance(numbers, list | tuple) and all(type(number) is int for number in numbers)
        if is_list and name not in by_layer and LAYER_NUMBERS.fullmatch(name):
            tiny[name] = sorted({min(number, len(kept) - 1) for number in numbers})
    if own:
        tiny["per_layer_config"] = {place: own[layer] for place, layer in enumerate(kept) if layer in own}
    if outputs:
        tiny |= {"out_features": None, "out_indices": list(range(len(kept) - outputs + 1, len(kept) + 1))}
    return tiny
