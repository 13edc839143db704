"""`--ray`, on a cluster that was started apart."""

import ipaddress
import socket

import numpy as np
import pytest

import featurestore
from featurestore.engine.workers import driver, ray_cluster
from featurestore.engine.workers.layout import Workers
from featurestore.errors import ModelError
from tests.engine import tables, tiny
from tests.s3_server import ACCESS_KEY, SECRET_KEY
from tests.workers import watched

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


def test_workers_force_a_version_on_s3_and_no_log_holds_a_key(tmp_path, rows, s3_url, cluster, ray_home, s3_server):
    store = tables.add(tmp_path, rows, store=featurestore.open(s3_url))
    model = tiny.checkpoint("llama")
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


def test_the_tests_ray_stays_on_this_machine(head):
    family = head[0].children(recursive=True)
    sockets = [link for process in family if not watched.is_gone(process) for link in process.net_connections("inet")]
    assert sockets
    ends = [end.ip.removeprefix("::ffff:") for link in sockets for end in (link.laddr, link.raddr) if end]
    assert all(ipaddress.ip_address(end).is_loopback for end in ends)
    assert not any("dashboard.py" in " ".join(each.cmdline()) for each in family if not watched.is_gone(each))


def test_a_program_that_has_joined_ray_keeps_its_workers_there(store, cluster, monkeypatch):
    monkeypatch.setattr(driver, "Worker", watched.Dying)
    monkeypatch.setattr(driver, "RESTARTS", 1)
    with ray_cluster.connected(Workers(1, cluster, None)), pytest.raises(ModelError, match="kept dying") as raised:
        featurestore.materialize(store, tiny.checkpoint("llama"), workers=1)
    assert type(raised.value.__cause__).__module__ == "ray.exceptions"
    assert "\n" not in str(raised.value)
    assert store.features() == []


def test_mistaken_options_are_refused(store, cli, ray_environment):
    def refusal(*words):
        return cli("materialize", "--model", tiny.checkpoint("llama"), *words, fails=True)

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Can't join Ray at 127.0.0.1" in refusal("--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert "HOST:PORT" in refusal("--ray", "ray://127.0.0.1:1")
    assert "from 1 up" in refusal("--workers", 0)
    assert "CUDA_VISIBLE_DEVICES" in refusal("--workers", 2, "--device", "cuda:1")
