"""Each preset's config.json, at its true shape or tiny."""

from typing import Any

TINY = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
TINY_DECODER = dict(TINY, vocab_size=1024, num_key_value_heads=2, head_dim=16, max_position_embeddings=512)


def config_of(preset: str, tiny: bool = False) -> dict[str, Any]:
    def layers(width, inner, depth, heads, small=TINY, **more):
        true = dict(hidden_size=width, intermediate_size=inner, num_hidden_layers=depth, num_attention_heads=heads)
        return true | more | (small if tiny else {})

    def decoder(kind, *shape, vocabulary, groups, head, positions, small=TINY_DECODER, **more):
        sizes = dict(vocab_size=vocabulary, num_key_value_heads=groups, head_dim=head)
        return layers(*shape, small, model_type=kind, max_position_embeddings=positions, **sizes, **more)

    def tower(*shape, image, patch=14, **more):
        return layers(*shape, dict(TINY, image_size=4 * patch), image_size=image, patch_size=patch, **more)

    def mistral(vocabulary):
        sizes = dict(vocabulary=vocabulary, groups=8, head=128, positions=32768)
        return decoder("mistral", 4096, 14336, 32, 32, **sizes, rms_norm_eps=1e-5, sliding_window=40 if tiny else 4096)

    def gemma(vocabulary):
        return decoder("gemma", 2048, 16384, 18, 8, vocabulary=vocabulary, groups=1, head=256, positions=8192)

    def paligemma(image):
        vision = tower(*so400m, image=image, model_type="siglip_vision_model", vision_use_head=False)
        width = 64 if tiny else 2048
        vision["projection_dim"] = width
        sizes = dict(hidden_size=width, projection_dim=width)
        return dict(model_type="paligemma", text_config=gemma(257216), vision_config=vision, **sizes)

    def siglip(*shape, **image):
        text = layers(*shape, vocab_size=1024 if tiny else 32000, bos_token_id=None, eos_token_id=None)
        return dict(model_type="siglip", text_config=text, vision_config=tower(*shape, **image))

    def smollm(vocabulary, **more):
        return decoder("llama", 576, 1536, 30, 9, vocabulary=vocabulary, groups=3, head=64, positions=8192, **more)

    so400m = (1152, 4304, 27, 16)
    if preset.startswith("qwen-"):
        return _qwen(takes_images="-vl" in preset, gptq=preset.endswith("int4"), tiny=tiny)
    qwen25 = decoder("qwen2_5_vl", 3584, 18944, 28, 28, vocabulary=152064, groups=4, head=128, positions=128000)
    qwen25_tower = dict(hidden_size=1280, intermediate_size=3420, depth=32, num_heads=16, out_hidden_size=3584)
    if tiny:
        qwen25_tower = dict(hidden_size=64, intermediate_size=128, depth=2, num_heads=4, out_hidden_size=64)
    perceiver = dict(hidden_size=64, resampler_n_latents=4, resampler_depth=1, resampler_head_dim=8) if tiny else {}
    return {
        "mistral": mistral(32000),
        "gemma": gemma(256000),
        "paligemma": paligemma(448),
        "paligemma-pt-224": paligemma(224),
        "idefics2": dict(
            model_type="idefics2",
            text_config=mistral(32003),
            vision_config=tower(*so400m, image=980),
            perceiver_config=perceiver,
        ),
        "llava": dict(
            model_type="llava",
            text_config=decoder("llama", 4096, 11008, 32, 32, vocabulary=32064, groups=32, head=128, positions=4096),
            vision_config=tower(1024, 4096, 24, 16, image=336, model_type="clip_vision_model"),
        ),
        "qwen2.5-vl": dict(
            qwen25,
            rope_theta=1e6,
            rope_scaling=dict(type="mrope", mrope_section=[2, 3, 3] if tiny else [16, 24, 24]),
            vision_config=dict(qwen25_tower, fullatt_block_indexes=[1] if tiny else [7, 15, 23, 31]),
        ),
        "vit-bigg": dict(
            model_type="clip",
            projection_dim=32 if tiny else 1280,
            text_config=layers(1280, 5120, 32, 20, hidden_act="gelu"),
            vision_config=tower(1664, 8192, 48, 16, image=224, hidden_act="gelu"),
        ),
        "siglip": siglip(*so400m, image=384),
        "siglip-base": siglip(768, 3072, 12, 12, image=224, patch=16),
        "smollm2": smollm(49152, tie_word_embeddings=True),
        "smolvlm": dict(
            model_type="idefics3",
            text_config=smollm(49280),
            vision_config=tower(768, 3072, 12, 12, image=512, patch=16),
            scale_factor=2 if tiny else 4,
            pad_token_id=0,
        ),
        "minilm": layers(384, 1536, 6, 12, dict(TINY, vocab_size=1024), model_type="bert"),
    }[preset]


def shallow(config: dict[str, Any], depth: int) -> dict[str, Any]:
    """The same widths with few layers, so that a CPU can time them."""
    fewer = {"num_hidden_layers": depth, "depth": depth, "layers": depth, "fullatt_block_indexes": [depth - 1]}
    return {
        key: shallow(value, depth) if isinstance(value, dict) else fewer.get(key, value)
        for key, value in config.items()
    }


def _qwen(takes_images: bool, gptq: bool, tiny: bool) -> dict[str, Any]:
    config: dict[str, Any] = dict(
        model_type="qwen",
        auto_map={"AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel"},
        vocab_size=151936,
        hidden_size=4096,
        intermediate_size=22016,
        num_hidden_layers=32,
        num_attention_heads=32,
        layer_norm_epsilon=1e-6,
        rotary_emb_base=10000,
        seq_length=2048 if takes_images else 8192,
        max_position_embeddings=8192 if takes_images else 32768,
        use_dynamic_ntk=True,
        use_logn_attn=True,
    )
    visual = dict(image_size=448, patch_size=14, width=1664, layers=48, heads=16, mlp_ratio=4.9231, output_dim=4096)
    if tiny:
        config |= dict(TINY, hidden_size=128, vocab_size=1024, seq_length=64, max_position_embeddings=512)
        visual |= dict(image_size=70, width=32, layers=2, heads=4, output_dim=128, n_queries=9)
    if takes_images:
        config["visual"] = visual
    if gptq:
        config["quantization_config"] = dict(quant_method="gptq", bits=4, group_size=32 if tiny else 128, sym=True)
    return config
