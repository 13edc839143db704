"""`materialize` through ONNX Runtime gives what plain transformers gives."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import featurestore
from featurestore.engine.onnx.plans import INT8_SCHEME
from featurestore.errors import InputError, ModelError
from featurestore.models import base
from featurestore.version import __version__
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn
from tests.export import graphs  # noqa: F401  (for its tiny model)

EVERY_VIEW = dict(pooling=["mean", "cls", "last"])


def run(store, model, **options):
    return featurestore.materialize(store, checkpoint(model), **{"device": "cpu"} | options)


def records():
    return list(Path(os.environ["FSTORE_CACHE"]).glob("exports/*/*/*/export.json"))


def test_text_from_one_token_to_the_limit(tmp_path, rows):
    rows[0]["evidence"] = "a"
    store = tables.add(tmp_path, rows)
    result = run(store, "bare-bert", backend="onnx", layers=[1, -1], pooling="mean")
    assert (result.precision, result.provenance["backend"]) == ("fp32", "onnx")
    assert sum(feature.cut for feature in result.features) > 0
    reference.assert_equal_rows(store, "bare-bert", tmp_path, rows, reference.Text(checkpoint("bare-bert"), 64))


@pytest.mark.parametrize("name", ["tiny-siglip", "clip"])
def test_both_towers(store, tmp_path, rows, name):
    run(store, name, backend="onnx", pooling=["mean", "cls", "last", "projected"])
    assert len(records()) == 2
    reference.assert_equal_rows(store, name, tmp_path, rows, reference.Dual(checkpoint(name)))


def test_the_encoder_of_an_encoder_decoder(store, tmp_path, rows):
    run(store, "t5", backend="onnx", **EVERY_VIEW)
    reference.assert_equal_rows(store, "t5", tmp_path, rows, reference.Text(checkpoint("t5"), 64))


def test_feature_maps(store, tmp_path, rows):
    run(store, "resnet", backend="onnx", **EVERY_VIEW)
    reference.assert_equal_rows(store, "resnet", tmp_path, rows, reference.Vision(checkpoint("resnet")))


@pytest.mark.parametrize("name", ["sentence-cls", "sentence-prompted"])
def test_dense_and_normalize_modules(store, rows, name):
    """The second leaves its prompt out of the mean, and its convolutions would see any padding."""
    run(store, name, backend="onnx", inputs="evidence")
    pipeline = SentenceTransformer(str(checkpoint(name)), device="cpu")
    got = tables.vectors(store, f"{name}:evidence")
    assert max(tables.relative_error(got[row["id"]], pipeline.encode(row["evidence"])) for row in rows) < 1e-4


@may_warn("The recipe of roberta")
def test_the_life_of_a_cached_export(store, tmp_path, rows, monkeypatch):
    def backend(**options):
        return run(store, "roberta", force=True, **options).provenance["backend"]

    def timed_at(speedup, by=__version__):
        [record] = records()
        stored = json.loads(record.read_text())
        timing = {"rows_per_second": speedup * stored["torch_rows_per_second"], "timed_by": by}
        record.write_text(json.dumps(stored | timing))

    assert backend(backend="onnx") == "onnx"
    assert json.loads(records()[0].read_text())["timed_by"] == __version__
    timed_at(0.9)
    assert backend() == "torch"
    timed_at(1.1, by="0.1.0")
    assert backend() == "torch"
    timed_at(1.1)
    assert (backend(), backend(backend="torch")) == ("onnx", "torch")

    # Moved with its external weights, it runs, and loads none of torch's.
    monkeypatch.setenv("FSTORE_CACHE", str(shutil.move(tmp_path / "cache", tmp_path / "moved")))
    with monkeypatch.context() as patch:
        patch.setattr(base, "load_network", lambda *_: pytest.fail("weights were loaded"))
        assert backend() == "onnx"
    reference.assert_equal_rows(store, "roberta", tmp_path, rows, reference.Text(checkpoint("roberta"), 64))

    assert backend(precision="bf16") == "torch"
    assert backend(precision="fp32") == "onnx"
    assert backend(name="other-view", precision="fp32", pooling="cls") == "torch"
    weights = records()[0].with_name("model.onnx.data")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert backend() == "torch"


@may_warn("The recipe of bert")
def test_int8_is_a_recipe_of_its_own_and_ignores_batch_mates(store, tmp_path, rows):
    run(store, "bert", backend="onnx", precision="int8", inputs="evidence")
    assert store.read("bert:evidence", "test").version.recipe["quantization"] == INT8_SCHEME
    together = tables.vectors(store, "bert:evidence")
    plain = reference.Text(checkpoint("bert"), 64)
    got = np.stack([together[row["id"]] for row in rows])
    want = np.stack([plain([], row["evidence"])["mean"] for row in rows])
    assert 0.98 < tables.centred_cosine(got, want) < 0.999999

    assert run(store, "bert", inputs="evidence").computed == 0
    assert run(store, "bert", inputs="claim").provenance["backend"] == "onnx"
    assert run(store, "bert", inputs="evidence", backend="torch").computed == len(rows)

    alone = tables.add(tmp_path, [rows[2]], "one", featurestore.open(tmp_path / "other"))
    run(alone, "bert", backend="onnx", precision="int8", inputs="evidence")
    assert tables.relative_error(tables.vectors(alone, "bert:evidence")["r2"], together["r2"]) < 1e-5


def test_a_stored_precision_is_not_changed_unasked(store):
    run(store, "bert", precision="bf16", inputs="claim")
    with pytest.raises(InputError, match=r'set to bf16.*precision="fp32"'):
        run(store, "bert", backend="onnx")
    assert store.read("bert:claim", "test").version.recipe["precision"] == "bf16"


@pytest.mark.parametrize(
    ("name", "message"), [("llama", "--precision nf4"), ("idefics3", "4-bit"), ("sentence-static", 'backend="torch"')]
)
def test_what_is_not_an_encoder_is_refused(store, name, message):
    with pytest.raises(ModelError, match=message):
        run(store, name, backend="onnx")
    with pytest.raises(ModelError, match=message):
        featurestore.export_model(store, checkpoint(name), plan="cpu")
