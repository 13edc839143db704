"""Tokenizers and processors of each family's own classes, over a vocabulary in which each of WORDS is one token."""

import base64
import json
import string
from pathlib import Path
from typing import Any

import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = "the a red blue river bridge photo shows crowd storm old city near was taken in true false".split()  # noqa: SIM905
PARTS = "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
IDEFICS_CHAT = (
    "{% for message in messages %}User:{{ '' if message.content[0].type == 'image' else ' ' }}"
    + PARTS.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN_CHAT = (
    "{% for message in messages %}<|im_start|>user\n"
    + PARTS.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAVA_CHAT = (
    "{% for message in messages %}{{ message.role | upper }}: "
    + PARTS.replace("IMAGE", "<image>\\n")
    + " {% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
MISTRAL_CHAT = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]


def write_processor(config: dict[str, Any], folder: Path) -> None:
    """Also sets the config's token ids, which follow from the vocabulary."""
    kind = config["model_type"]
    vision = config.get("vision_config", {})
    side = vision.get("image_size")
    square = {"height": side, "width": side}
    if kind == "qwen":
        return _write_tiktoken(config, folder)
    if kind == "mistral":
        parts = [_llama(chat_template=MISTRAL_CHAT)]
    elif kind == "gemma":
        parts = [gemma_tokenizer()]
    elif kind == "idefics2":
        slots = config["perceiver_config"].get("resampler_n_latents", 64)
        images = tf.Idefics2ImageProcessorPil(do_image_splitting=True)
        parts = [tf.Idefics2Processor(images, _llama(), slots, chat_template=IDEFICS_CHAT)]
        config["image_token_id"] = parts[0].image_token_id
    elif kind == "idefics3":
        images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 4 * side}, max_image_size={"longest_edge": side})
        slots = (side // vision["patch_size"] // config["scale_factor"]) ** 2
        words = byte_level([*IDEFICS_TOKENS, "<global-img>"])
        parts = [tf.Idefics3Processor(images, words, image_seq_len=slots, chat_template=IDEFICS_CHAT)]
        config["image_token_id"] = parts[0].image_token_id
    elif kind == "paligemma":
        images = tf.SiglipImageProcessorPil(size=square)
        images.image_seq_length = (side // vision["patch_size"]) ** 2
        parts = [tf.PaliGemmaProcessor(images, gemma_tokenizer())]
        config["image_token_index"] = parts[0].image_token_id
    elif kind == "llava":
        images = tf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square)
        words = _llama(extra_special_tokens=["<image>"])
        counting = dict(num_additional_image_tokens=1)
        parts = [tf.LlavaProcessor(images, words, vision["patch_size"], "default", LLAVA_CHAT, **counting)]
        config["image_token_index"] = parts[0].image_token_id
    elif kind == "qwen2_5_vl":
        marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
        words = byte_level(marks)
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": QWEN_CHAT}))
        pixels = dict(image_processor_type="Qwen2VLImageProcessor", min_pixels=3136, max_pixels=12845056)
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
        parts = [words]
        config["image_token_id"] = words.convert_tokens_to_ids("<|image_pad|>")
    elif kind == "clip":
        parts = [byte_level(), tf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square)]
    elif kind == "siglip":
        parts = [byte_level(wrap="$A </s>"), tf.SiglipImageProcessorPil(size=square)]
    else:
        parts = [byte_level(wrap="<s> $A </s>" if kind == "bert" else "$A")]
    for part in parts:
        part.save_pretrained(folder)
    return None


def _prefixes(space: str) -> list[str]:
    """Every start of every word, shortest first: each is the one before it, merged with a letter."""
    return sorted({space + word[:end] for word in WORDS for end in range(1, len(word) + 1)}, key=lambda x: (len(x), x))


def _pieces(first: list[str], space: str) -> dict[str, Any]:
    tokens = [*first, *_prefixes(space)]
    merges = [(prefix[:-1], prefix[-1]) for prefix in _prefixes(space)]
    return {"vocab": {token: rank for rank, token in enumerate(tokens)}, "merges": merges}


def _sentencepiece(special: list[str]) -> dict[str, Any]:
    return _pieces([*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase], "▁")


def _llama(**options: Any) -> Any:
    return tf.LlamaTokenizer(**_sentencepiece(["<unk>", "<s>", "</s>"]), add_bos_token=True, **options)


def gemma_tokenizer() -> Any:
    return tf.GemmaTokenizer(**_sentencepiece(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]), add_bos_token=True)


def byte_level(special: list[str] | dict[str, str] | None = None, wrap: str = "$A") -> Any:
    core = Tokenizer(models.BPE(**_pieces(["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())], "Ġ")))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=special or [])
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def _write_tiktoken(config: dict[str, Any], folder: Path) -> None:
    tokens = [*(bytes([byte]) for byte in range(256)), b"\n\n", *(prefix.encode() for prefix in _prefixes(" "))]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "qwen.tiktoken").write_text("".join(lines))
    if "visual" in config:
        config["visual"]["image_start_id"] = len(tokens) + 214
