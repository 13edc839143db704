import shutil

import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import featurestore
from featurestore.errors import ModelError
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint
from tests.export import graphs  # noqa: F401  (for its tiny model)

pytestmark = pytest.mark.weights


def assert_equals_torch(store, tmp_path, rows, model, **options):
    """Gives the exporter that the run used."""
    result = featurestore.materialize(store, model, backend="onnx", device="cpu", **options)
    plain = tables.add(tmp_path, rows, store=featurestore.open(tmp_path / "torch"))
    featurestore.materialize(plain, model, backend="torch", precision="fp32", device="cpu", **options)
    for feature in store.features():
        for view in feature.views:
            got, want = (tables.vectors(one, f"{feature.name}:{view}") for one in (store, plain))
            assert max(tables.relative_error(got[row], want[row]) for row in want) < 1e-4
    return result.provenance["exporter"]


@pytest.fixture
def hub_graph():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.mark.parametrize("model", ["minilm", "siglip-base", "facebook/dinov2-small", "FacebookAI/roberta-base"])
def test_fp32_equals_torch(store, tmp_path, rows, model):
    assert assert_equals_torch(store, tmp_path, rows, model) == "transformers"


@pytest.mark.parametrize("model", ["minilm", "siglip-base"])
def test_int8_passes_the_gate(tmp_path, model):
    exports = featurestore.export_model(tmp_path / "store", model, plan="cpu", precision="int8")
    assert all(0.98 <= export.gate["figure"] < 1 for export in exports)


def test_optimum(store, tmp_path, rows):
    featurestore.export_model(store, "minilm", plan="cpu", exporter="optimum")
    assert assert_equals_torch(store, tmp_path, rows, "minilm") == "optimum"
    for model in ("siglip-base", checkpoint("clip")):
        towers = featurestore.export_model(store, model, plan="cpu", exporter="optimum", pooling=["projected"])
        assert [export.gate["figure"] < 1e-4 for export in towers] == [True, True]


def test_the_hubs_graph(store, tmp_path, rows, hub_graph):
    featurestore.export_model(store, "minilm", plan="cpu", graph=hub_graph)
    assert assert_equals_torch(store, tmp_path, rows, "minilm") == hub_graph


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_hubs_graph_with_one_matrix_transposed_fails(store, tmp_path, hub_graph, precision):
    graph = onnx.load(hub_graph)
    matrix = next(tensor for tensor in graph.graph.initializer if tensor.dims == [384, 384])
    matrix.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(matrix).T.copy(), matrix.name))
    onnx.save(graph, tmp_path / "damaged.onnx")
    with pytest.raises(ModelError, match=r"fails the parity gate: (relative error|mean centred cosine)"):
        featurestore.export_model(store, "minilm", plan="cpu", precision=precision, graph=tmp_path / "damaged.onnx")


def test_a_graph_above_2_gb_runs_after_a_move(store, tmp_path, rows, monkeypatch):
    [export] = featurestore.export_model(store, checkpoint("huge-bert"), plan="cpu")
    assert (export.folder / "model.onnx.data").stat().st_size > 2**31
    monkeypatch.setenv("FSTORE_CACHE", str(shutil.move(tmp_path / "cache", tmp_path / "moved")))
    monkeypatch.delattr("featurestore.engine.onnx.exporter.Exporter")
    featurestore.materialize(store, checkpoint("huge-bert"), backend="onnx", device="cpu")
    reference.assert_equal_rows(store, "huge-bert", tmp_path, rows, reference.Text(checkpoint("huge-bert"), 64))
