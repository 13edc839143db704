"""Which worker gets which cores and rows. None of this starts Ray."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import featurestore
from featurestore.engine import encoder, plan
from featurestore.engine.backends import Machine
from featurestore.engine.naming import model_settings
from featurestore.engine.workers.layout import Layout, Workers, share_cluster
from featurestore.engine.workers.processes import worker_variables
from featurestore.engine.workers.ray_cluster import shared_variables
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions
from featurestore.util.runtimes import devices
from tests.engine import tiny

HEAD = {"CPU": 4}
BIG = {"CPU": 64, "GPU": 8}
SMALL = {"CPU": 12, "GPU": 2}


@pytest.mark.parametrize(
    ("nodes", "count", "device", "expected"),
    [
        ([HEAD, BIG, SMALL], None, None, (10, "cuda", 6)),
        ([HEAD, BIG], 3, None, (3, "cuda", 8)),
        ([{}, HEAD, HEAD], None, None, (2, "cpu", 4)),
        ([HEAD, HEAD], 3, None, (3, "cpu", 2)),
        ([HEAD, SMALL], 4, "cpu", (4, "cpu", 4)),
    ],
)
def test_a_cluster_is_shared_out(nodes, count, device, expected):
    assert share_cluster(Workers(count, "auto", device), nodes) == expected


@pytest.mark.parametrize(
    ("nodes", "count", "device", "message"),
    [([SMALL], 3, None, "Use workers=2"), ([HEAD], None, "cuda", "GPU .* has 0"), ([HEAD], 5, None, "core .* has 4")],
)
def test_more_workers_than_fit_are_refused(nodes, count, device, message):
    with pytest.raises(InputError, match=message):
        share_cluster(Workers(count, "auto", device), nodes)


@pytest.mark.parametrize(("visible", "expected"), [(None, ["0", "1"]), ("5, 2,7", ["5", "2"])])
def test_each_process_gets_one_of_the_visible_gpus(monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [worker_variables(Layout(2, "cuda", 4), number)["CUDA_VISIBLE_DEVICES"] for number in (0, 1)] == expected


@given(st.lists(st.integers(1, 100), min_size=1, max_size=200), st.sampled_from([1, 32]), st.integers(1, 64))
@pytest.mark.slow
def test_windows_spread_the_rows_and_divide_no_cluster(sizes, weight, count):
    clusters = np.repeat(np.random.default_rng(0).permutation(len(sizes)), sizes)
    rows = np.arange(len(clusters))
    work = plan.Work("text", [], [], np.zeros_like(rows), rows, rows.astype("S16"), np.array([weight]), clusters)

    parts = list(work.divided(count))

    assert np.concatenate([part.positions for part in parts]).tolist() == rows.tolist()
    assert sum(len(set(part.clusters)) for part in parts) == len(sizes)
    assert max(map(len, parts)) <= min(len(rows) / count, plan.WINDOW / weight) + max(sizes)


def test_a_window_is_prepared_while_another_computes(store):
    settings = model_settings(store, "claims", tiny.checkpoint("llama"), ModelOptions(precision="fp32"))
    shared = encoder.Encoder(settings, Machine(device="cpu"), {})
    computing = threading.Event()
    prepared = threading.Event()
    overlapped = []
    prompts = shared.model.prompts
    embed = shared.runner.launch

    def preparing(rows):
        if computing.is_set():
            prepared.set()
        return prompts(rows)

    def embedding(*batch):
        computing.set()
        overlapped.append(prepared.wait(20))
        return embed(*batch)

    shared.model.prompts = preparing
    shared.runner.launch = embedding
    with ThreadPoolExecutor(1) as other:
        first = other.submit(shared.encode, ["a red river"])
        assert computing.wait(20)
        shared.encode(["a red river"])
        first.result()
    assert overlapped == [True, True]


@pytest.mark.parametrize(("tls", "asked", "sent"), [("0", False, False), ("1", False, True), ("0", True, True)])
def test_keys_cross_the_network_only_under_tls_or_on_request(monkeypatch, tls, asked, sent):
    secrets = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SSE_CUSTOMER_KEY_BASE64"]
    for name in secrets:
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("RAY_USE_TLS", tls)
    variables = shared_variables(asked)
    assert variables["AWS_ENDPOINT_URL"] == "http://127.0.0.1:9"
    assert [name for name in secrets if name in variables] == (secrets if sent else [])


@pytest.mark.parametrize(("gpus", "device", "hinted"), [(4, None, True), (1, None, False), (4, "cuda:2", False)])
def test_idle_gpus_are_mentioned(store, monkeypatch, caplog, gpus, device, hinted):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(devices, "_check_card", lambda _: None)
    monkeypatch.setattr(encoder, "choose_device", lambda _: torch.device("cpu"))
    with caplog.at_level(logging.INFO, "featurestore"):
        featurestore.materialize(store, tiny.checkpoint("llama"), inputs="claim", precision="fp32", device=device)
    assert ("Add --workers 4 to use them all" in caplog.text) == hinted
