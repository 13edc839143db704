"""Prompts and preprocessing mean what they mean in sentence-transformers, and what was stored otherwise turns stale."""

import numpy as np
import pytest
import transformers as tf
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers

import featurestore
from featurestore.errors import StaleError
from featurestore.models import settings
from featurestore.store.features.parts import PARTS
from featurestore.store.io.documents import read_document, seal
from tests.engine.tiny import VOCABULARY, checkpoint, edit_json, tokenizer
from tests.expected import may_warn

pytestmark = may_warn("The recipe of m changes")

TEXTS = ["The River rose", "an old bridge near the city"]
QUERY = dict(prompts={"query": "query: "}, default_prompt_name="query")


def saved(folder, steps, **options):
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def static(folder, **options):
    return saved(folder, [modules.StaticEmbedding(tokenizer(), embedding_dim=8)], **options)


def with_chat_format(folder, **options):
    return saved(folder, [modules.Transformer(str(checkpoint("llama"))), modules.Pooling(64)], **options)


def lowercasing(folder):
    saved(folder, [modules.Transformer(str(checkpoint("bert"))), modules.Pooling(64, include_prompt=False)])
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


@pytest.fixture
def store(tmp_path):
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("rows", {"text": TEXTS, "split": ["train"] * 2})
    return store


def embed(store, folder, **options):
    return featurestore.materialize(store, folder, name="m", precision="fp32", **options)


def assert_equals_peer(store, folder, prompt=None, inputs=TEXTS, feature="m:text"):
    wanted = SentenceTransformer(str(folder), device="cpu").encode(inputs, prompt=prompt)
    np.testing.assert_allclose(store.read(feature).vectors, wanted, atol=1e-5)


def embed_as_the_first_release(monkeypatch, store, folder, **options):
    """It joined the prompt to the text, and its settings had no `pipeline_prompt`."""
    to_json = settings.ModelSettings.to_json

    def early_json(self):
        stored = to_json(self)
        del stored["recipe"]["pipeline_prompt"]
        return stored

    with monkeypatch.context() as patch:
        patch.setattr(settings, "_with_pipeline_prompt", lambda same: same)
        patch.setattr("featurestore.store.features.faults._is_early", lambda version: False)
        patch.setattr(settings.ModelSettings, "to_json", early_json)
        embed(store, folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("build", [static, with_chat_format])
def test_a_prompt_replaces_the_default(store, tmp_path, build):
    folder = build(tmp_path / "pipeline", **QUERY)
    for prompt in (None, "passage: ", ""):
        embed(store, folder, prompt=None if prompt is None else prompt + "{text}")
        assert_equals_peer(store, folder, prompt)
    assert embed(store, folder).computed == 0


def test_a_pipeline_that_lowercases_does_so_to_its_prompt(store, tmp_path):
    folder = lowercasing(tmp_path / "pipeline")
    edit_json(folder / "config_sentence_transformers.json", prompts={"document": None}, default_prompt_name="document")
    embed(store, folder, prompt="The Storm: {text}")
    assert_equals_peer(store, folder, "The Storm: ")


def test_stacked_prompts_turn_stale(monkeypatch, store, tmp_path):
    folder = static(tmp_path / "pipeline", **QUERY)
    embed_as_the_first_release(monkeypatch, store, folder, prompt="passage: {text}")
    with pytest.raises(StaleError, match="applies differently"):
        store.read("m:text")
    assert embed(store, folder).computed == 2
    assert_equals_peer(store, folder, "passage: ")


@pytest.mark.parametrize(("defaults", "prefix"), [(QUERY, None), ({}, "passage: ")])
def test_prompts_that_were_stored_rightly_stay(monkeypatch, store, tmp_path, defaults, prefix):
    folder = static(tmp_path / "pipeline", **defaults)
    embed_as_the_first_release(monkeypatch, store, folder, prompt=(prefix or "") + "{text}")
    assert_equals_peer(store, folder, prefix)
    assert not embed(store, folder).features[0].new


def test_zeros_for_a_text_with_no_tokens_turn_stale_alone(monkeypatch, tmp_path):
    words = tokenizer()
    words.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    folder = saved(tmp_path / "pipeline", [modules.StaticEmbedding(words, embedding_dim=8)])
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("rows", {"id": ["a", "b"], "text": ["\u200b", "river"], "split": ["train"] * 2})
    with monkeypatch.context() as patch:
        patch.setattr(
            "featurestore.models.families.any_sentence.Family._count_tokens", lambda self, texts: [1] * len(texts)
        )
        embed_as_the_first_release(monkeypatch, store, folder)
    assert "holds zeros" in store.features()[0].stale
    done = embed(store, folder)
    assert (done.computed, done.reused, done.skipped) == (0, 1, 1)
    assert list(store.read("m:text").ids) == ["b"]


def test_an_encoder_that_was_saved_without_its_decoder(store, tmp_path):
    config = tf.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    for part in (tf.T5EncoderModel(config), tokenizer("$A </s>", model_max_length=64)):
        part.save_pretrained(tmp_path / "bare")
    folder = saved(tmp_path / "pipeline", [modules.Transformer(str(tmp_path / "bare")), modules.Pooling(32)])
    embed(store, folder)
    assert_equals_peer(store, folder)


@pytest.mark.slow
def test_a_pipeline_resizes_with_pillow_and_reads_a_path_as_text(tmp_path):
    """Pillow is what it used before torchvision was installed."""
    folder = saved(tmp_path / "pipeline", [modules.Transformer(str(checkpoint("clip")), max_seq_length=24)])
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8))
    path = str(tmp_path / "photo.png")
    image.save(path)
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("rows", {"image": [path], "text": [path], "split": ["train"]}, text="text", image="image")
    embed(store, folder)
    peer = SentenceTransformer(str(folder), device="cpu")
    assert not np.allclose(store.read("m:image").vectors, peer.encode([image]), atol=1e-6)
    peer[0].processor.image_processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    np.testing.assert_allclose(store.read("m:image").vectors, peer.encode([image]), atol=1e-6)
    np.testing.assert_allclose(store.read("m:text").vectors, peer.encode([{"text": path}]), atol=1e-5)


def test_zeros_in_a_part_of_the_first_release_are_not_reused(store):
    reusable = store.reusable("recipe")
    digests = np.array([b"a" * 16, b"b" * 16])
    with reusable.writer() as writer:
        writer.add(digests, {"mean": np.array([[0.0, 0.0], [0.0, 1.0]])}, np.zeros(2, bool))
    assert not reusable.missing(digests, ["mean"]).any()
    [entry] = [entry for entry in store.storage.walk(PARTS) if entry.path.endswith(".json")]
    index = read_document(store.storage, entry.path)
    del index["skips_empty"]
    store.storage.write(entry.path, seal(entry.path, index))
    assert store.reusable("recipe").missing(digests, ["mean"]).tolist() == [True, False]
