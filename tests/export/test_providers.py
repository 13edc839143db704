"""The GPU providers: what can be shown without a card, and what needs one."""

import importlib.util
import os
import sys

import numpy as np
import onnx
import pytest
import torch

import featurestore
from featurestore.engine.onnx import trials
from featurestore.engine.onnx.graph.build import row_shape
from featurestore.engine.onnx.runner import Exported, OnnxRunner
from featurestore.engine.onnx.runtime import providers, sessions, trt
from featurestore.errors import ModelError
from featurestore.models.views import View
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint
from tests.export.graphs import foreign_graph, half_graph

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="shows what a machine with no GPU says")


@pytest.fixture
def tensorrt_rtx(monkeypatch):
    if not importlib.util.find_spec("tensorrt_rtx"):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("tensorrt-rtx is not installed: pip install '.[tensorrt-rtx]'")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    trt._logger.cache_clear()
    yield
    trt._logger.cache_clear()


@pytest.mark.parametrize(
    ("name", "tower", "views", "tokens"),
    [("sentence-cls", "text", ["sentence", "mean", "last"], 64), ("tiny-siglip", "image", ["mean", "projected"], 16)],
)
def test_tensorrt_builds_an_engine_for_the_a100(tensorrt_rtx, tmp_path, monkeypatch, name, tower, views, tokens):
    monkeypatch.setattr(trt, "FIRST_LENGTH", 32)  # so that a tiny model has two profiles
    model, plan, graph = half_graph(name, (tower, views), "tensorrt", tmp_path)
    shapes = list(trt.profiles(plan, row_shape(model, tower), tokens))
    engine = trt.build_engine(graph, plan, shapes, "SM80")
    assert engine.stat().st_size > graph.with_name("model.onnx.data").stat().st_size


@pytest.mark.parametrize("adopted", [False, True])
def test_the_fused_half_graph_for_cuda_is_right_on_a_cpu(tmp_path, rows, adopted):
    source = foreign_graph("bert", tmp_path / "foreign.onnx") if adopted else "transformers"
    model, plan, graph = half_graph("bert", ("text", ["mean"], source), "cuda", tmp_path)
    written = onnx.load(graph, load_external_data=False).graph
    assert adopted or any("Attention" in node.op_type for node in written.node)
    assert max(written.initializer, key=lambda tensor: np.prod(tensor.dims)).data_type == onnx.TensorProto.FLOAT16
    runner = OnnxRunner(model, {"text": Exported(tmp_path, plan, True)}, torch.device("cpu"))
    got = trials.vectors_of(runner, [[row["evidence"]] for row in rows], [View("mean")])["mean"]
    plain = reference.Text(checkpoint("bert"), 64)
    assert tables.centred_cosine(got, np.stack([plain([], row["evidence"])["mean"] for row in rows])) > 0.999


@without_gpu
def test_a_provider_that_cannot_load_names_its_library(cli, store, monkeypatch):
    model = ("--model", checkpoint("bert"))
    said = cli("export", *model, "--plan", "export/a100.toml", fails=True)
    assert "libcuda.so.1" in said or "onnxruntime-gpu" in said
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install '.[tensorrt]'" in cli("materialize", *model, "--backend", "tensorrt", fails=True)
    assert not store.features()
    assert "onnxruntime" in providers.check("onnx")


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_fell_back_to_the_cpu_is_an_error(tmp_path):
    with pytest.raises(ModelError, match="CUDAExecutionProvider"):
        sessions.OrtSession(foreign_graph("bert", tmp_path / "model.onnx"), torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("backend", ["onnx", "tensorrt"])
@pytest.mark.parametrize("name", ["bert", "tiny-siglip"])
def test_on_a_gpu(store, tmp_path, rows, name, backend, precision):
    try:
        providers.check(backend)
    except (ModelError, ImportError) as absent:
        pytest.skip(str(absent))
    result = featurestore.materialize(store, checkpoint(name), backend=backend, precision=precision, device="cuda")
    assert result.provenance["backend"] == backend
    plain = reference.Text(checkpoint(name), 64) if name == "bert" else reference.Dual(checkpoint(name))
    reference.assert_equal_rows(store, name, tmp_path, rows, plain, 1e-4 if precision == "fp32" else 1e-2)
