"""Tiny random checkpoints, saved in the published layouts."""

import json
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from featurestore.models.presets import Preset
from featurestore.models.settings import ModelOptions, resolve_settings
from tests.engine.tables import WORDS

HOME = tempfile.TemporaryDirectory(prefix="fstore-tiny-")
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<image>", "<|im_end|>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += ["<end_of_utterance>"]
VOCABULARY = 400
CHAT_FORMAT = (
    "<s>{% for message in messages %}User:{% if message.content is string %} {{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
LAYERS = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
TEXT = dict(LAYERS, vocab_size=VOCABULARY, bos_token_id=0, pad_token_id=1, eos_token_id=2, initializer_range=0.1)
DECODER = dict(TEXT, num_key_value_heads=2, head_dim=16, max_position_embeddings=256)
VISION = dict(LAYERS, image_size=32, patch_size=8, initializer_range=0.1)
SQUARE = dict(size={"height": 32, "width": 32})
CROPPED = dict(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
BUILDERS = {}


@cache
def checkpoint(name):
    """The folder of a tiny model, built once."""
    torch.manual_seed(0)
    folder = Path(HOME.name) / name
    for part in BUILDERS[name]():
        part.save_pretrained(str(folder))
    return folder


@cache
def opened(name, **options):
    """A tiny model that can prepare rows; its weights are not loaded."""
    asked = ModelOptions(**{"precision": "fp32"} | options)
    return resolve_settings(name, Preset("", str(checkpoint(name))), None, asked).open()


def builder(build):
    BUILDERS[build.__name__.replace("_", "-")] = build
    return build


def tokenizer(wrap="<s> $A", **options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([" ".join(WORDS * 2)], trainer)
    core.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 0), ("</s>", 2)])
    names = dict(bos_token="<s>", eos_token="</s>", pad_token="<pad>", unk_token="<unk>")
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **names, **options)


@builder
def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), tokenizer(chat_template=CHAT_FORMAT, padding_side="left")


@builder
def windowed():
    return tf.MistralForCausalLM(tf.MistralConfig(**DECODER, sliding_window=12)), tokenizer()


@builder
def tiny_gemma():
    return tf.GemmaForCausalLM(tf.GemmaConfig(**DECODER)), tokenizer()


@builder
def qwen2():
    config = tf.Qwen2Config(**DECODER, use_sliding_window=True, sliding_window=9, max_window_layers=1)
    return tf.Qwen2ForCausalLM(config), tokenizer("$A")


@builder
def qwen3():
    return tf.Qwen3ForCausalLM(tf.Qwen3Config(**DECODER)), tokenizer("$A")


@builder
def bert():
    return tf.BertForMaskedLM(tf.BertConfig(**TEXT, max_position_embeddings=64)), tokenizer("<s> $A </s>")


@builder
def odd_heads():
    """As in TinyBERT, whose heads have 26 numbers."""
    return tf.BertModel(tf.BertConfig(**TEXT | dict(hidden_size=104))), tokenizer("<s> $A </s>")


@builder
def huge_heads():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | dict(head_dim=264))), tokenizer()


def with_head_size(size):
    config = tf.MistralConfig(**DECODER | dict(head_dim=size, initializer_range=0.05), sliding_window=100)
    return tf.MistralForCausalLM(config), tokenizer()


HEAD_SIZES = (72, 104, 128, 256)  # of SigLIP, bigG, Mistral and Gemma
BUILDERS.update({f"head-{size}": partial(with_head_size, size) for size in HEAD_SIZES})


@builder
def roberta():
    return tf.RobertaForMaskedLM(tf.RobertaConfig(**TEXT, max_position_embeddings=66)), tokenizer("<s> $A </s>")


@builder
def xlm_roberta():
    return tf.XLMRobertaModel(tf.XLMRobertaConfig(**TEXT, max_position_embeddings=66)), tokenizer("<s> $A </s>")


@builder
def gpt2():
    config = tf.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, n_positions=128)
    return tf.GPT2LMHeadModel(config), tokenizer("$A", padding_side="left")


@builder
def t5():
    config = tf.T5Config(vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=64, num_layers=2, num_heads=4)
    return tf.T5ForConditionalGeneration(config), tokenizer("$A </s>", model_max_length=64)


@builder
def convbert():
    config = tf.ConvBertConfig(**TEXT, embedding_size=64, max_position_embeddings=64)
    return tf.ConvBertModel(config), tokenizer("<s> $A </s>")


@builder
def longrope():
    rope = dict(rope_type="longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8, rope_theta=1e4)
    config = tf.Phi3Config(**DECODER, original_max_position_embeddings=40, rope_parameters=rope)
    return tf.Phi3ForCausalLM(config), tokenizer()


@builder
def tiny_siglip():
    config = tf.SiglipConfig(text_config=dict(TEXT, max_position_embeddings=24), vision_config=VISION)
    words = tokenizer("$A </s>", model_input_names=["input_ids"])
    return tf.SiglipModel(config), words, tf.SiglipImageProcessorPil(**SQUARE)


@builder
def clip():
    text = dict(TEXT, max_position_embeddings=24, eos_token_id=5)
    config = tf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=32)
    words = tokenizer()
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <|im_end|>", special_tokens=[("<s>", 0), ("<|im_end|>", 5)]
    )
    return tf.CLIPModel(config), words, tf.CLIPImageProcessorPil(**CROPPED)


@builder
def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**VISION)), tf.ViTImageProcessorPil(**SQUARE)


@builder
def vit_mae():
    return tf.ViTMAEModel(tf.ViTMAEConfig(**VISION)), tf.ViTImageProcessorPil(**SQUARE)


@builder
def resnet():
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return tf.ResNetForImageClassification(config), tf.ViTImageProcessorPil(**SQUARE)


@builder
def idefics3():
    text = dict(DECODER, model_type="llama")
    config = tf.Idefics3Config(text_config=text, vision_config=VISION, scale_factor=2, image_token_id=4, pad_token_id=1)
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = tf.Idefics3Processor(images, tokenizer("$A"), image_seq_len=4, chat_template=CHAT_FORMAT)
    return tf.Idefics3ForConditionalGeneration(config), processor


@builder
def tiny_llava():
    """With a language model that no packed family covers."""
    return llava("granite", "default")


@builder
def packed_llava():
    return llava("llama", "full")


def llava(language_model, patches):
    config = tf.LlavaConfig(
        text_config=dict(DECODER, model_type=language_model),
        vision_config=dict(VISION, model_type="clip_vision_model"),
        image_token_index=4,
        vision_feature_select_strategy=patches,
    )
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessorPil(**CROPPED),
        tokenizer(),
        patch_size=8,
        vision_feature_select_strategy=patches,
        num_additional_image_tokens=1,
        chat_template=CHAT_FORMAT,
    )
    return tf.LlavaForConditionalGeneration(config), processor


def _pipeline(base, pooling, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [modules.Transformer(str(checkpoint(base)), max_seq_length=40), modules.Pooling(64, **pooling)]
    return [SentenceTransformer(modules=[*steps, modules.Dense(64, 24), modules.Normalize()], device="cpu", **options)]


@builder
def sentence_cls():
    return _pipeline("bert", dict(pooling_mode="cls"))


@builder
def sentence_prompted():
    pooling = dict(pooling_mode="mean", include_prompt=False)
    return _pipeline("convbert", pooling, prompts={"query": "the river: "}, default_prompt_name="query")


@builder
def sentence_static():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    return [SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer(), embedding_dim=16)], device="cpu")]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
