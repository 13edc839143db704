"""Qwen's config.json, as the Qwen2 config that computes the same."""

from typing import Any

from transformers import Qwen2Config

from featurestore.errors import ModelError
from featurestore.models.checkpoint import Checkpoint

# The first release named these fields as GPT-2 does.
OLD_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
    "n_positions": "max_position_embeddings",
}
# Every published checkpoint has these values, and others would compute something else.
FIXED = {"rotary_pct": 1.0, "no_bias": True, "apply_residual_connection_post_layernorm": False}


def read_config(checkpoint: Checkpoint) -> Any:
    published = checkpoint.json("config.json")
    fields = {OLD_NAMES[name]: value for name, value in published.items() if name in OLD_NAMES} | published
    for name, value in FIXED.items():
        if fields.get(name, value) != value:
            raise ModelError(f"{checkpoint.source} sets {name} to {fields[name]}. Only {value} is supported.")
    return Qwen2Config(
        vocab_size=fields["vocab_size"],
        hidden_size=fields["hidden_size"],
        intermediate_size=fields["intermediate_size"] // 2,  # Qwen counts both halves of the gated layer
        num_hidden_layers=fields["num_hidden_layers"],
        num_attention_heads=fields["num_attention_heads"],
        num_key_value_heads=fields["num_attention_heads"],
        max_position_embeddings=fields["max_position_embeddings"],
        rms_norm_eps=fields["layer_norm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": float(fields["rotary_emb_base"])},
        tie_word_embeddings=False,
        seq_length=fields["seq_length"],
        use_dynamic_ntk=fields["use_dynamic_ntk"],
        use_logn_attn=fields["use_logn_attn"],
        visual=fields.get("visual"),
        gptq_group_size=_gptq_group_size(checkpoint),
        with_head=False,
    )


def _gptq_group_size(checkpoint: Checkpoint) -> int | None:
    saved = checkpoint.json("config.json").get("quantization_config") or checkpoint.json("quantize_config.json")
    if not saved:
        return None
    kind = (saved.get("quant_method", "gptq"), saved.get("bits"), saved.get("checkpoint_format", "gptq"))
    if kind != ("gptq", 4, "gptq") or saved["group_size"] < 1:
        raise ModelError(
            f"{checkpoint.source} is quantized, but not with 4-bit GPTQ in groups. "
            "Use its Int4 release, or the unquantized one with --precision nf4 or int8."
        )
    return saved["group_size"]
