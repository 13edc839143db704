"""A row's vector equals the plain one-row transformers result, whatever its batch mates."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore import materialize
from featurestore.engine import plan
from featurestore.engine.torch import backend as torch_backend
from featurestore.models import families
from tests.engine import reference, tables
from tests.engine.reference import assert_equal_rows
from tests.engine.tiny import checkpoint

pytestmark = pytest.mark.slow

ONE_TILE = {"do_image_splitting": False}
TEXT_LIMITS = {
    "llama": 256, "windowed": 256, "tiny-gemma": 256, "qwen2": 256, "qwen3": 256, "longrope": 256,
    "bert": 64, "roberta": 64, "xlm-roberta": 64, "gpt2": 128, "t5": 64, "convbert": 64,
}  # fmt: skip


def embed_every_view(store, name, *more, **options):
    options = {"precision": "fp32"} | options
    materialize(store, checkpoint(name), layers=[0, 1], **options)
    return materialize(store, checkpoint(name), pooling=["cls", "last", *more], **options)


@pytest.mark.parametrize("name", TEXT_LIMITS)
def test_text_models(store, rows, tmp_path, name):
    result = embed_every_view(store, name)
    assert_equal_rows(store, name, tmp_path, rows, reference.Text(checkpoint(name), TEXT_LIMITS[name]))
    assert {feature.feature for feature in result.features if feature.cut} == {f"{name}:evidence", f"{name}:mm_text"}
    assert set(result.features[0].views) == {"mean", "cls", "last", "mean-l0", "mean-l1"}


@pytest.mark.parametrize("name", ["tiny-siglip", "clip"])
def test_dual_encoders(store, rows, tmp_path, name):
    embed_every_view(store, name, "projected")
    assert_equal_rows(store, name, tmp_path, rows, reference.Dual(checkpoint(name)))


@pytest.mark.parametrize(("name", "layers"), [("vit", [0, 1]), ("resnet", [])])
def test_image_models(store, rows, tmp_path, name, layers):
    materialize(store, checkpoint(name), precision="fp32", layers=layers)
    assert_equal_rows(store, name, tmp_path, rows, reference.Vision(checkpoint(name)))


@pytest.mark.parametrize(("name", "image_options"), [("idefics3", ONE_TILE), ("tiny-llava", {}), ("packed-llava", {})])
def test_vision_language_models(store, rows, tmp_path, name, image_options):
    result = embed_every_view(store, name)
    assert len({feature.feature for feature in result.features}) == 8
    assert_equal_rows(store, name, tmp_path, rows, reference.Chat(checkpoint(name), 256, image_options))


def test_a_model_stays_in_the_family_that_first_embedded_it(store, monkeypatch):
    """So a release that packs one more family computes nothing again."""
    with monkeypatch.context() as before:
        before.delitem(families.FAMILIES, "llava")
        materialize(store, checkpoint("packed-llava"), precision="fp32", inputs="mm_claim", name="old")
    assert materialize(store, "old", inputs="mm_claim").computed == 0
    materialize(store, checkpoint("packed-llava"), precision="fp32", inputs="mm_claim", name="new")
    old, new = (store.read(f"{name}:mm_claim") for name in ("old", "new"))
    assert (old.version.recipe["family"], new.version.recipe["family"]) == ("any_vlm", "llava")
    np.testing.assert_allclose(new.vectors, old.vectors, atol=1e-4)


@pytest.mark.parametrize("name", ["sentence-cls", "sentence-prompted", "sentence-static"])
def test_sentence_transformers_pipelines(store, rows, tmp_path, name):
    from sentence_transformers import SentenceTransformer

    materialize(store, checkpoint(name), precision="fp32")
    pipeline = SentenceTransformer(str(checkpoint(name)), device="cpu")
    assert_equal_rows(store, name, tmp_path, rows, lambda images, text: {"sentence": pipeline.encode(text)})


@settings(max_examples=6)
@given(seed=st.integers(0, 1000), budget=st.integers(1, 300), window=st.integers(1, 400))
def test_any_batching_gives_the_same_vectors(tmp_path_factory, seed, budget, window):
    folder = tmp_path_factory.mktemp("batching")
    rows = tables.claims(folder, count=6, seed=seed)
    store = tables.add(folder, rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_backend, "CPU_TOKENS", budget)
        patch.setattr(plan, "WINDOW", window)
        materialize(
            store, checkpoint("idefics3"), precision="fp32", inputs=["mm_claim", "mm_image", "mm_text", "claim"]
        )
    assert_equal_rows(store, "idefics3", folder, rows, reference.Chat(checkpoint("idefics3"), 256, ONE_TILE))


@pytest.mark.parametrize("name", ["llama", "vit", "clip"])
def test_the_last_layer_is_the_default_view(store, name):
    result = materialize(store, checkpoint(name), precision="fp32", layers=[2, -1])
    assert {tuple(feature.views) for feature in result.features} == {("mean",)}


@pytest.mark.parametrize("name", ["idefics3", "tiny-siglip"])
@pytest.mark.parametrize(("precision", "floor"), [("bf16", 0.999), ("fp16", 0.9999), ("int8", 0.98), ("nf4", 0.7)])
def test_lower_precisions_stay_close(store, name, precision, floor):
    feature = "mm_claim" if name == "idefics3" else "evidence"
    found = {}
    for each in ("fp32", precision):
        materialize(store, checkpoint(name), precision=each, name=each, inputs=feature)
        found[each] = np.stack(list(tables.vectors(store, f"{each}:{feature}").values()))
    assert floor < tables.centred_cosine(found[precision], found["fp32"]) < 1 - 1e-8


def test_nf4_is_bitsandbytes_nf4_with_double_quantization(store, rows, tmp_path):
    materialize(store, checkpoint("llama"), precision="nf4", inputs="claim")
    scheme = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    plain = reference.Text(checkpoint("llama"), 256, dtype=torch.bfloat16, quantization_config=scheme, device_map="cpu")
    assert_equal_rows(store, "llama", tmp_path, rows, plain, tolerance=0.03)


def test_int8_does_not_depend_on_batch_mates(store, monkeypatch):
    materialize(store, checkpoint("llama"), precision="int8", inputs="evidence")
    together = tables.vectors(store, "llama:evidence")
    monkeypatch.setattr(torch_backend, "CPU_TOKENS", 1)
    materialize(store, checkpoint("llama"), inputs="evidence", force=True)
    alone = tables.vectors(store, "llama:evidence")
    assert max(tables.relative_error(alone[row], together[row]) for row in alone) < 0.03
