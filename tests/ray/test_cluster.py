"""`--ray`, on a cluster that was started apart."""

import shutil
import socket

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import featurestore
from featurestore.engine.workers import ray_driver
from featurestore.errors import InputError, ModelError, StorageError
from tests.engine import reference, tables, tiny
from tests.ray import watched
from tests.s3_server import ACCESS_KEY, SECRET_KEY


def test_workers_force_a_version_on_s3_and_no_log_holds_a_key(tmp_path, rows, s3_url, cluster, ray_home, s3_server):
    store, model = tables.add(tmp_path, rows, store=featurestore.open(s3_url)), tiny.checkpoint("llama")
    first = featurestore.materialize(store, model, inputs="both=evidence,claim", precision="fp32")
    before = store.read("llama:both")

    forced = featurestore.materialize(store, model, inputs="both", force=True, ray=cluster, share_credentials=True)

    after = store.read("llama:both")
    assert forced.computed == first.computed == len(rows)
    assert {(version.number, version.provenance["workers"]) for version in store.show("llama:both")} == {(2, 1)}
    assert forced.provenance["check"]["path"].startswith("packed")
    np.testing.assert_allclose(after.vectors, before.vectors, atol=1e-4)
    logs = [file.read_bytes() for file in ray_home.glob("ray/*/logs/**/*") if file.is_file()]
    stored = [store.storage.read(entry.path) for entry in store.storage.walk("claims") + store.storage.walk("_fstore")]
    assert logs
    assert not any(key.encode() in data for key in (ACCESS_KEY, SECRET_KEY) for data in logs + stored)


@pytest.mark.parametrize(
    ("worker", "error", "message"),
    [
        (watched.WithACopyOfTheStore, StorageError, "can't see the store .*store-copy"),
        (watched.WithoutImages, InputError, r"can't see the image .*\d\.png"),
        (watched.WithoutModel, ModelError, "can't see the model folder .*eyes"),
        (watched.Dying, ModelError, "kept dying"),
    ],
)
def test_a_worker_that_cannot_work_says_why(tmp_path, store, cluster, monkeypatch, worker, error, message):
    model = shutil.copytree(tiny.checkpoint("vit"), tmp_path / "eyes")
    shutil.copytree(store.location, store.location + "-copy")
    monkeypatch.setattr(ray_driver, "Worker", worker)
    monkeypatch.setattr(ray_driver, "RESTARTS", 1)
    with pytest.raises(error, match=message) as raised:
        featurestore.materialize(store, model, ray=cluster, workers=1)
    assert "\n" not in str(raised.value)
    assert store.features() == []


def test_a_worker_checks_its_path_and_says_when_it_falls_back(tmp_path, store, rows, cluster, monkeypatch):
    monkeypatch.setattr(ray_driver, "Worker", watched.WithALeakingKernel)
    with pytest.warns(featurestore.FstoreWarning, match="packed.flash is off by") as warned:
        featurestore.materialize(store, tiny.checkpoint("llama"), inputs="claim", precision="fp32", ray=cluster)
    assert len([each for each in warned if each.category is featurestore.FstoreWarning]) == 1
    assert store.read("llama:claim", "train").version.provenance["check"]["failed"] == ["packed+flash"]
    reference.assert_equal_rows(store, "llama", tmp_path, rows, reference.Text(tiny.checkpoint("llama"), 256))


def test_an_error_while_computing_is_one_line(tmp_path, store, cluster, cli):
    model = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "broken")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * np.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})

    started, error = cli("materialize", "--model", model, "--ray", cluster, fails=True).splitlines()

    assert started == "Starting 1 worker on cpu."
    assert error.startswith("Error: The model gave NaN or infinity for ")
    assert store.features() == []


def test_mistaken_options_are_refused(store, cli):
    def refusal(*words):
        return cli("materialize", "--model", tiny.checkpoint("llama"), *words, fails=True)

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Can't join Ray at 127.0.0.1" in refusal("--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert "HOST:PORT" in refusal("--ray", "ray://127.0.0.1:1")
    assert "from 1 up" in refusal("--workers", 0)
    assert "CUDA_VISIBLE_DEVICES" in refusal("--workers", 2, "--device", "cuda:1")
