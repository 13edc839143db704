"""`--workers`, in real processes that get real signals."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

import featurestore
from tests.engine import tables, tiny
from tests.ray.watched import FREE_TASKS, wait_for


@contextmanager
def running(folder, *words):
    """A driver, once its workers are held."""
    command = [sys.executable, "-m", "tests.ray.watched", "materialize", "--json", "--precision", "fp32", *words]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    with subprocess.Popen(list(map(str, command)), cwd=folder, **pipes) as driver:
        try:
            workers = int(words[words.index("--workers") + 1])
            wait_for(lambda: driver.poll() is not None or len(held(folder)) == workers)
            assert driver.poll() is None, driver.stderr.read()
            wait_for(lambda: len(finished(folder)) >= workers * FREE_TASKS)
            yield driver
        finally:
            driver.kill()


def held(folder):
    return [int(file.stem) for file in folder.glob("*.held")]


def finished(folder):
    """How many contents each finished task computed."""
    return [int(count) for file in folder.glob("*.done") for count in file.read_text().split()]


def forget(folder):
    for file in [*folder.glob("*.held"), *folder.glob("*.done")]:
        file.unlink()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_loopback(address):
    return ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def assert_same_vectors(store, alone, features):
    for feature in features:
        got, want = store.read(feature), alone.read(feature)
        assert got.ids.tolist() == want.ids.tolist()
        assert max(map(tables.relative_error, got.vectors, want.vectors)) < 1e-4


def test_two_workers_equal_one_process_though_one_is_killed(tmp_path, store, rows):
    model, inputs = tiny.checkpoint("idefics3"), ["mm_claim", "evidence", "mm_text"]
    (tmp_path / "3.png").write_bytes(b"<html>")
    alone = tables.add(tmp_path, rows, store=featurestore.open(tmp_path / "alone"))
    expected = featurestore.materialize(alone, model, inputs=inputs, precision="fp32")

    with running(tmp_path, "--model", model, *(f"--input={name}" for name in inputs), "--workers", 2) as driver:
        family = psutil.Process(driver.pid).children(recursive=True)
        sockets = [link for process in family if not is_gone(process) for link in process.net_connections("inet")]
        assert sockets
        assert all(is_loopback(end) for link in sockets for end in (link.laddr, link.raddr) if end)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family if not is_gone(process))
        os.kill(held(tmp_path)[0], signal.SIGKILL)
        (tmp_path / "go").touch()
        output, notes = driver.communicate()

    assert notes.splitlines() == [
        "Starting 2 workers on cpu.",
        "Embedding with idefics3 in fp32, through torch on cpu.",
    ]
    result = json.loads(output)
    assert (result["computed"], result["skipped"]) == (expected.computed, expected.skipped)
    assert expected.skipped == 15
    assert_same_vectors(store, alone, [f"idefics3:{name}" for name in inputs])
    assert not list((tmp_path / "store/_fstore").glob("parts/*/*"))


def test_a_stopped_or_killed_driver_loses_no_finished_task(tmp_path, store, rows):
    model = tiny.checkpoint("llama")
    alone = tables.add(tmp_path, rows, store=featurestore.open(tmp_path / "alone"))
    left = featurestore.materialize(alone, model, precision="fp32").computed

    for stop in (signal.SIGINT, signal.SIGKILL):
        with running(tmp_path, "--model", model, "--workers", 1) as driver:
            family = psutil.Process(driver.pid).children(recursive=True)
            if stop == signal.SIGINT:
                os.killpg(driver.pid, stop)  # as a terminal does
                notes = driver.communicate()[1]
                assert notes.endswith("Stopped. Finished work is kept: run the same command again to go on.\n")
                assert len(notes.splitlines()) <= 4
                assert driver.returncode == 130
            else:
                driver.kill()
            wait_for(lambda family=family: all(map(is_gone, family)))
        left -= sum(finished(tmp_path))
        forget(tmp_path)
        assert store.features() == []

    # Had the second run computed the first one's rows again, more would be left.
    assert featurestore.materialize(store, model, precision="fp32").computed == left > 0
    assert_same_vectors(store, alone, ["llama:claim", "llama:evidence", "llama:mm_text"])
