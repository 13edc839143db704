"""Under half precision, a decoder's residual stream stays in float32.

A few of its channels are thousands of times larger than what each layer adds, so rounding the running sum is most of
half precision's error. The matrix products, which take the time, stay in half precision.
"""

from typing import Any

import torch

NORMS = ("input_layernorm", "post_attention_layernorm")
GEMMA_NORM = "pre_feedforward_layernorm"  # from Gemma 2 on, this one stands before the MLP


def widen_residual(text_model: Any, dtype: torch.dtype) -> torch.dtype:
    """Let a Llama-like stack take float32 embeddings. Gives the type that its embeddings should now have."""
    layers = getattr(text_model, "layers", [])
    if dtype == torch.float32 or not layers or not all(hasattr(layer, name) for layer in layers for name in NORMS):
        return dtype
    for layer in layers:
        for norm in filter(None, (getattr(layer, name, None) for name in (*NORMS, GEMMA_NORM))):
            norm.float().register_forward_hook(lambda norm, inputs, output: output.to(dtype))
    text_model.rotary_emb.register_forward_hook(lambda rotary, inputs, output: tuple(x.to(dtype) for x in output))
    return torch.float32
