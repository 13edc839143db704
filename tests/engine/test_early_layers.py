"""A job that needs only early layers stops there, and its vectors are the whole model's."""

import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from featurestore import Encoder, materialize, search
from featurestore.engine.backends import Machine
from featurestore.engine.naming import model_settings
from featurestore.engine.sample import embed_sample
from featurestore.errors import InputError, ModelError
from featurestore.models.networks import memory
from featurestore.models.settings import ModelOptions
from featurestore.models.views import views_for
from tests.engine import reference, tables, tiny
from tests.engine.reference import assert_equal_rows
from tests.engine.tiny import checkpoint

pytestmark = pytest.mark.slow

EARLY = ["mean-l0", "mean-l1"]
REFERENCES = {
    "llama": ("claim", lambda source: reference.Text(source, 256)),
    "bert": ("claim", lambda source: reference.Text(source, 64)),
    "gpt2": ("claim", lambda source: reference.Text(source, 128)),
    "t5": ("claim", lambda source: reference.Text(source, 64)),
    "vit": ("claim_image", reference.Vision),
    "tiny-siglip": (["claim", "claim_image"], reference.Dual),
    "packed-llava": ("mm_claim", lambda source: reference.Chat(source, 256)),
    "tiny-llava": ("mm_claim", lambda source: reference.Chat(source, 256)),
}


def without_second_layer(name, folder):
    """A copy of a checkpoint that lacks its last layer's weights, but for those of a language model's image tower."""
    source = shutil.copytree(checkpoint(name), folder / name)
    tensors = load_file(source / "model.safetensors")
    is_late = [
        key for key in tensors if ".1." in key.replace("layer.1.DenseRelu", "").replace("layer.1.layer_norm", "")
    ]
    late = [key for key in is_late if not key.startswith("decoder.") and "vision_tower" not in key]
    assert late
    save_file({key: tensors[key] for key in tensors.keys() - late}, source / "model.safetensors", {"format": "pt"})
    return source


@pytest.mark.parametrize("name", REFERENCES)
def test_early_views_equal_the_whole_models_and_need_no_later_weights(store, rows, tmp_path, name):
    inputs, plain = REFERENCES[name]
    source = without_second_layer(name, tmp_path)
    done = materialize(store, source, inputs=inputs, views=EARLY, precision="fp32")
    assert done.features[0].views == EARLY
    assert (done.provenance["depth"], done.provenance["check"]["failed"]) == (1, [])
    assert_equal_rows(store, name, tmp_path, rows, plain(checkpoint(name)))
    with pytest.raises(ModelError, match="missing"):
        materialize(store, source, inputs=inputs)


def test_a_model_that_lists_its_own_states_gives_them_without_its_final_norm(store, rows, tmp_path):
    torch.manual_seed(0)
    tf.BloomModel(tf.BloomConfig(vocab_size=400, hidden_size=32, n_layer=3, n_head=2)).save_pretrained(tmp_path / "m")
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    source = shutil.copytree(tmp_path / "m", tmp_path / "short" / "m")
    kept = {key: tensor for key, tensor in load_file(source / "model.safetensors").items() if "h.2." not in key}
    save_file(kept, source / "model.safetensors", {"format": "pt"})
    materialize(store, source, inputs="claim", views=EARLY, precision="fp32")
    assert_equal_rows(store, "m", tmp_path, rows, reference.Text(tmp_path / "m", 256))


@pytest.mark.parametrize(("precision", "disabled"), [("int8", ""), ("nf4", ""), ("bf16", "packed")])
def test_other_precisions_and_paths_stop_early_too(store, tmp_path, monkeypatch, precision, disabled):
    monkeypatch.setenv("FSTORE_DISABLE", disabled)
    options = dict(inputs="claim", precision=precision)
    materialize(store, without_second_layer("llama", tmp_path), name="early", views="last-l1", **options)
    materialize(store, checkpoint("llama"), name="whole", views=["last-l1", "mean"], **options)
    np.testing.assert_array_equal(store.read("early:claim").vectors, store.read("whole:claim:last-l1").vectors)


def test_early_and_whole_jobs_reuse_each_other(store):
    def job(**options):
        return materialize(store, checkpoint("llama"), inputs="claim", precision="fp32", **options)

    job(views="mean-l1")
    first = store.read("llama:claim")
    assert first.view == "mean-l1"
    assert job(views="cls-l0").provenance["depth"] == 0
    assert store.read("llama:claim").view == "mean-l1"
    assert set(job().features[0].views) == {"mean", "mean-l1", "cls-l0"}
    assert store.read("llama:claim").view == "mean"
    kept = store.read("llama:claim:mean-l1")
    np.testing.assert_array_equal(kept.vectors, first.vectors)
    assert kept.version.fingerprint == first.version.fingerprint

    assert job(layers="all").provenance["depth"] == 0  # the only view that was missing
    assert job(name="other", views=["mean-l0", "mean-l2"]).computed == 0


def test_a_bare_name_keeps_its_view_until_every_split_has_the_default(store, rows, tmp_path, cli, caplog):
    materialize(store, checkpoint("llama"), inputs="claim", views="mean-l1", precision="fp32")
    tables.add(tmp_path, [row | {"claim": "edited"} if row is rows[0] else row for row in rows])
    repair = store.features()[0].stale.split("`")[1].split()[1:]
    cli(*repair, "--store", store.location)
    assert store.read("llama:claim").view == "mean-l1"

    with caplog.at_level("INFO", "featurestore"):
        materialize(store, "llama", inputs="claim", splits="train")
        store.tag("mixed")
        assert store.read("llama:claim@mixed", "train").view == "mean-l1"
        stored = store.read("llama:claim", ids=[rows[0]["id"]]).vectors[0]
        assert tables.relative_error(Encoder.from_feature(store, "llama:claim").encode("edited"), stored) < 1e-4
        assert "now reads" not in caplog.text
        materialize(store, "llama", inputs="claim")
    assert "llama:claim now reads the view mean." in caplog.text


def test_a_query_and_an_encoder_stop_early_too(store, tmp_path):
    source = without_second_layer("llama", tmp_path)
    materialize(store, source, inputs="claim", views="mean-l1", precision="fp32")
    assert len(search(store, "llama:claim", text="a new text", k=2)) == 2
    got = Encoder(source, view="mean-l1", precision="fp32").encode("a new text")
    assert tables.relative_error(got, reference.Text(checkpoint("llama"), 256)([], "a new text")["mean-l1"]) < 1e-4


def test_the_memory_check_counts_only_the_layers_that_load(store, monkeypatch):
    whole = sum(tensor.nbytes for tensor in tf.AutoModel.from_pretrained(checkpoint("llama")).parameters())
    monkeypatch.setattr(memory, "free_memory", lambda device: whole)
    assert materialize(store, checkpoint("llama"), inputs="claim", precision="fp32", views="mean-l1").computed
    with pytest.raises(ModelError, match="GB free"):
        materialize(store, checkpoint("llama"), inputs="claim")


def test_a_sample_publishes_nothing_and_the_full_job_reuses_it(store, rows):
    settings = model_settings(store, "claims", checkpoint("llama"), ModelOptions(precision="fp32"))
    positions = {"train": np.array([3, 0]), "test": np.array([1])}
    views = {"evidence": ["mean-l1", "last"]}
    sample = embed_sample(store, settings, store.dataset(), positions, views, Machine())["evidence"]
    assert not store.features()
    assert sample.truncated.tolist() == [False, True, False]
    done = materialize(store, checkpoint("llama"), inputs="evidence", views="mean-l1", precision="fp32")
    assert done.computed == len(rows) - 3
    stored = tables.vectors(store, "llama:evidence")
    np.testing.assert_array_equal(sample.vectors["mean-l1"], [stored[row] for row in ("r5", "r1", "r4")])


def test_a_pooling_with_a_layer_keeps_the_final_layer():
    assert views_for(["last"], [1], ["mean", "last"], 3) == ["last-l1", "last"]
    assert views_for([], ["all"], ["mean"], 2) == ["mean-l0", "mean-l1", "mean"]


@pytest.mark.parametrize("options", [{"views": "mean-l3"}, {"views": "meen"}, {"views": "mean", "layers": 1}])
def test_bad_views_are_refused(store, options):
    with pytest.raises(InputError, match=r"layer 3|'mean'|--view|views"):
        materialize(store, checkpoint("llama"), precision="fp32", **options)
