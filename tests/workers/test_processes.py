"""`--workers`, in real processes that get real signals."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import featurestore
from featurestore.engine.workers import driver
from featurestore.errors import InputError, ModelError, StorageError
from tests.engine import tables, tiny
from tests.workers import watched
from tests.workers.watched import FREE_TASKS, is_gone, wait_for

pytestmark = pytest.mark.slow

FEATURES = ["llama:claim", "llama:evidence", "llama:mm_text"]
ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys
import featurestore
from featurestore.engine.workers import driver
from tests.workers import watched

with open("ran", "a") as notes:
    notes.write("once")
driver.Worker = watched.WatchedCopier
print(featurestore.materialize("store", "llama", workers=2).computed, "ray" in sys.modules)
"""


@contextmanager
def running(folder, *words):
    """A driver, once its workers are held."""
    line = [sys.executable, "-m", "tests.workers.watched", "materialize", "--json", "--precision", "fp32", *words]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    with subprocess.Popen(
        list(map(str, line)), cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes
    ) as command:
        try:
            workers = int(words[words.index("--workers") + 1])
            wait_for(lambda: command.poll() is not None or len(held(folder)) == workers)
            assert command.poll() is None, command.stderr.read()
            wait_for(lambda: len(finished(folder)) >= workers * FREE_TASKS)
            yield command
        finally:
            command.kill()


def held(folder):
    return [int(file.stem) for file in folder.glob("*.held")]


def finished(folder):
    """How many contents each finished task computed."""
    return [int(count) for file in folder.glob("*.done") for count in file.read_text().split()]


def forget(folder):
    for file in [*folder.glob("*.held"), *folder.glob("*.done")]:
        file.unlink()


def embedded_alone(folder, rows, store):
    """A store for watched workers to copy from, and how many contents it computed. `store` gets its settings."""
    alone = tables.add(folder, rows, store=featurestore.open(folder / "alone"))
    computed = featurestore.materialize(alone, tiny.checkpoint("llama"), precision="fp32").computed
    store.save_model_settings("claims", "llama", alone.model_settings("claims", "llama"))
    return alone, computed


def assert_same_vectors(store, alone, features):
    for feature in features:
        got = store.read(feature)
        want = alone.read(feature)
        assert got.ids.tolist() == want.ids.tolist()
        assert max(map(tables.relative_error, got.vectors, want.vectors)) < 1e-4


def test_two_workers_equal_one_process_though_one_is_killed(tmp_path, store, rows):
    alone, computed = embedded_alone(tmp_path, rows, store)

    with running(tmp_path, "--model", "llama", "--workers", 2) as command:
        family = psutil.Process(command.pid).children(recursive=True)
        assert sorted(process.pid for process in family) == sorted(held(tmp_path))
        assert not any(process.net_connections("inet") for process in family)
        os.kill(held(tmp_path)[0], signal.SIGKILL)
        (tmp_path / "go").touch()
        output, notes = command.communicate()

    assert notes.splitlines() == [
        "Starting 2 workers on cpu.",
        "Embedding with llama in fp32, through torch on cpu.",
    ]
    assert json.loads(output)["computed"] == computed
    assert_same_vectors(store, alone, FEATURES)
    assert not list((tmp_path / "store/_fstore").glob("parts/*/*"))


def test_a_stopped_or_killed_driver_loses_no_finished_task(tmp_path, store, rows):
    alone, left = embedded_alone(tmp_path, rows, store)

    for stop in (signal.SIGINT, signal.SIGKILL):
        with running(tmp_path, "--model", "llama", "--workers", 1) as command:
            family = psutil.Process(command.pid).children(recursive=True)
            if stop == signal.SIGINT:
                os.killpg(command.pid, stop)  # as a terminal does
                notes = command.communicate()[1]
                assert notes.endswith("Stopped. Finished work is kept: run the same command again to go on.\n")
                assert len(notes.splitlines()) <= 4
                assert command.returncode == 130
            else:
                command.kill()
            wait_for(lambda family=family: all(map(is_gone, family)))
        left -= sum(finished(tmp_path))
        forget(tmp_path)
        assert store.features() == []

    # Had the second run computed the first one's rows again, more would be left.
    assert featurestore.materialize(store, "llama").computed == left > 0
    assert_same_vectors(store, alone, FEATURES)


@pytest.mark.parametrize(
    ("worker", "error", "message"),
    [
        (watched.WithACopyOfTheStore, StorageError, "can't see the store .*store-copy"),
        (watched.WithoutImages, InputError, r"can't see the image .*\d\.png"),
        (watched.WithoutModel, ModelError, "can't see the model folder .*eyes"),
        (watched.Dying, ModelError, "kept dying"),
        (watched.Buggy, ModelError, "A worker failed: ZeroDivisionError: a bug"),
    ],
)
def test_a_worker_that_cannot_work_says_why(tmp_path, store, monkeypatch, worker, error, message):
    model = shutil.copytree(tiny.checkpoint("vit"), tmp_path / "eyes")
    shutil.copytree(store.location, store.location + "-copy")
    monkeypatch.setattr(driver, "Worker", worker)
    monkeypatch.setattr(driver, "RESTARTS", 1)
    with pytest.raises(error, match=message) as raised:
        featurestore.materialize(store, model, workers=1)
    assert "\n" not in str(raised.value)
    assert store.features() == []


def test_a_worker_checks_its_path_and_says_when_it_falls_back(tmp_path, store, rows, monkeypatch):
    """With a real model, and an image that it can't read."""
    (tmp_path / "3.png").write_bytes(b"<html>")
    model = tiny.checkpoint("idefics3")
    options = dict(inputs=["mm_claim", "evidence", "mm_text"], precision="fp32")
    alone = tables.add(tmp_path, rows, store=featurestore.open(tmp_path / "alone"))
    expected = featurestore.materialize(alone, model, **options)
    monkeypatch.setattr(driver, "Worker", watched.WithALeakingKernel)

    with pytest.warns(featurestore.FstoreWarning, match="packed.flash is off by") as warned:
        done = featurestore.materialize(store, model, workers=1, **options)

    assert len(warned) == 1
    assert store.read("idefics3:evidence", "train").version.provenance["check"]["failed"] == ["packed+flash"]
    assert (done.computed, done.skipped) == (expected.computed, expected.skipped)
    assert expected.skipped == 15
    assert_same_vectors(store, alone, [f"idefics3:{name}" for name in options["inputs"]])


def test_an_error_while_computing_is_one_line(tmp_path, store, cli):
    model = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "broken")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * np.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})

    started, error = cli("materialize", "--model", model, "--workers", 1, fails=True).splitlines()

    assert started == "Starting 1 worker on cpu."
    assert error.startswith("Error: The model gave NaN or infinity for ")
    assert store.features() == []


def test_a_script_needs_no_main_guard_and_no_ray(tmp_path, store, rows):
    alone, computed = embedded_alone(tmp_path, rows, store)
    (tmp_path / "go").touch()
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=variables, text=True)
    assert printed.split() == [str(computed), "False"]
    assert (tmp_path / "ran").read_text() == "once"
    assert_same_vectors(store, alone, FEATURES)
