"""Machines that are not as they seem: old drivers, broken cards, shared processes and bare checkouts."""

import importlib.metadata
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch
import transformers
from scipy.spatial.distance import cdist

import featurestore
from featurestore import FstoreError, FstoreWarning, materialize
from featurestore.engine.onnx.runtime import providers
from featurestore.engine.torch import advice
from featurestore.engine.torch.runners import PackedRunner
from featurestore.models import precision
from featurestore.probes import faiss_gpu, neighbours
from featurestore.util.runtimes import devices
from tests.engine import tables
from tests.engine.tiny import checkpoint
from tests.models import tiny as presets

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver."


def fails(message):
    def call(*arguments, **options):
        raise RuntimeError(message)

    return call


def with_card(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_an_old_driver_is_named_with_a_way_out(store, cli, monkeypatch):
    model = ("--model", checkpoint("bert"))
    cli("materialize", *model, "--input", "claim", "--device", "cpu")
    with_card(monkeypatch, fails(TOO_OLD))
    for command in (("materialize", *model), ("probe", "bert:claim"), ("export", *model)):
        said = cli(*command, fails=True)
        assert all(words in said for words in ("too old", "driver 580", "cuda-compat", "--device cpu"))
    assert cli("materialize", *model, "--device", "cpu", "--json")["computed"]
    checks = {check["name"]: check for check in cli("doctor", "--json")}
    assert "driver 580" in checks["cuda"]["detail"]
    assert checks["fp32"]["works"]


def test_a_card_that_torch_has_no_kernels_for_is_named(monkeypatch):
    with_card(monkeypatch, lambda device: (7, 0))
    with pytest.raises(FstoreError, match="no kernels for a card as old"):
        devices.choose_device()


def test_a_full_card_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", fails("CUDA error: out of memory\nSearch for it"))
    with pytest.raises(FstoreError, match="full, busy or broken: CUDA error: out of memory"):
        devices.free_memory(torch.device("cuda"))


@pytest.mark.parametrize(("capability", "works"), [((8, 0), True), ((9, 0), False)])
def test_tensorrt_for_rtx_does_not_claim_an_h100(monkeypatch, capability, works):
    pytest.importorskip("tensorrt_rtx")
    with_card(monkeypatch, lambda device: capability)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(providers, "_load", lambda user, library: None)
    monkeypatch.setattr(devices, "free_memory", lambda device: 0)
    if works:
        assert "tensorrt_rtx" in providers.check("tensorrt")
    else:
        with pytest.raises(FstoreError, match="SM90"):
            providers.check("tensorrt")


def test_a_large_model_does_not_land_on_the_cpu_silently(store, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(precision, "LARGE", 1)
    with pytest.warns(FstoreWarning, match="finds no GPU"):
        materialize(store, checkpoint("llama"), precision="fp32", inputs="claim")


def test_bf16_is_suggested_once_where_nf4_was_only_a_default(store, monkeypatch, caplog):
    saved = []
    monkeypatch.setattr(advice, "has_room_for_bf16", lambda model: not saved.append(advice.bytes_saved_by_nf4(model)))
    caplog.set_level(logging.INFO, "featurestore")
    options = dict(weights=presets.checkpoint("mistral"), inputs="claim", force=True)
    materialize(store, "mistral", name="asked", precision="nf4", **options)
    assert "--precision bf16" not in caplog.text
    for _ in range(2):
        materialize(store, "mistral", **options)
    assert caplog.text.count("--precision bf16") == 1
    linear_weights = sum(
        tensor.numel() for name, tensor in presets.tensors_of(options["weights"]).items() if "_proj" in name
    )
    assert saved == [pytest.approx(1.48 * linear_weights)]


@pytest.fixture
def untried_cards(monkeypatch):
    monkeypatch.setattr(faiss_gpu, "_problems", {})
    monkeypatch.setattr(faiss_gpu, "_resources", {})
    monkeypatch.setattr(faiss_gpu, "_has_driver", lambda: True)


def assert_finds_neighbours(gpu):
    rows = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    found = neighbours.nearest(rows, rows[:9], 3, gpu).positions[:, :3]
    np.testing.assert_array_equal(found, cdist(rows[:9], rows).argsort()[:, :3])


def test_a_card_that_aborts_faiss_leaves_knn_working(untried_cards, monkeypatch):
    monkeypatch.setattr(faiss_gpu, "TRIAL", "import os; os.abort()")
    monkeypatch.setattr(faiss, "get_num_gpus", fails("this would have aborted"))
    assert_finds_neighbours(faiss_gpu.choose_gpu(None))
    assert not faiss_gpu.is_tried(0)  # a small job doesn't wait for a card
    monkeypatch.setattr(neighbours.exact, "WORTH_A_CARD", 0)
    with pytest.warns(FstoreWarning, match="the CPU finds the same"):
        assert_finds_neighbours(faiss_gpu.choose_gpu(None))
    with pytest.raises(FstoreError, match="no device 'cuda' that works"):
        faiss_gpu.choose_gpu("cuda")
    [line] = [check for check in featurestore.doctor("cpu") if check.name == "faiss"]
    assert "the CPU, since the GPU fails" in line.detail


def test_a_cards_resources_are_kept_until_it_fills_up(untried_cards, monkeypatch):
    made = []
    monkeypatch.setattr(faiss_gpu, "_try_card", lambda card: None)
    monkeypatch.setattr(faiss, "StandardGpuResources", lambda: made.append(1), raising=False)
    monkeypatch.setattr(faiss, "knn_gpu", lambda resources, queries, rows, k, device: faiss.knn(queries, rows, k))
    for _ in range(2):
        assert_finds_neighbours(faiss_gpu.choose_gpu("cuda"))
    assert len(made) == 1
    monkeypatch.setattr(faiss, "knn_gpu", fails("cudaMalloc error out of memory"))
    with pytest.warns(FstoreWarning, match="out of memory"):
        assert_finds_neighbours(0)


def settings_of_libraries():
    backends = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    others = (backends.cudnn.allow_tf32, backends.cuda.cudnn_sdp_enabled(), transformers.logging.get_verbosity())
    return [switch.fp32_precision for switch in switches], others


def test_overlapping_jobs_leave_the_libraries_as_they_were(tmp_path, rows, monkeypatch, unchecked):
    """The first job ends while the second runs, which is the order in which saving and restoring goes wrong."""
    steps = SimpleNamespace(first_runs=threading.Event(), second_runs=threading.Event(), first_ended=threading.Event())
    launch = PackedRunner.launch
    during = []

    def in_turn(self, batch, views):
        first = self.model.config.model_type == "llama"
        (steps.first_runs if first else steps.second_runs).set()
        assert (steps.second_runs if first else steps.first_ended).wait(60)
        during.append((torch.backends.cudnn.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()))
        return launch(self, batch, views)

    monkeypatch.setattr(PackedRunner, "launch", in_turn)
    before = settings_of_libraries()
    models = [checkpoint("llama"), checkpoint("bert")]
    store = tables.add(tmp_path, rows)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(materialize, store, models[0], inputs="claim")
        assert steps.first_runs.wait(60)
        second = threads.submit(materialize, store, models[1], inputs="claim")
        first.result()
        steps.first_ended.set()
        second.result()
    assert settings_of_libraries() == before
    assert set(during) == {(False, False)}


def test_a_programs_own_low_precision_does_not_reach_fp32_vectors():
    torch.set_float32_matmul_precision("medium")
    try:
        with devices.float32_products(tf32=True), devices.float32_products(tf32=False):
            assert not torch.backends.cuda.matmul.allow_tf32
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_checkout_that_was_never_installed(tmp_path, cli, monkeypatch):
    store = tables.add(tmp_path, tables.claims(tmp_path, count=40))
    find = importlib.metadata.distribution
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: find("absent" if name == "fstore" else name))
    materialize(store, checkpoint("llama"), inputs="claim")
    number = store.read("llama:claim", "train").version.provenance["fstore"]
    assert number in cli("--version")
    cli("knn")
    cli("report", "--out", "report.html")
