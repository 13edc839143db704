"""Adopted graphs, sound and damaged."""

import numpy as np
import onnx
import pytest
import torch

import featurestore
from featurestore.engine.onnx.gate import judge
from featurestore.errors import InputError, ModelError
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint
from tests.export.graphs import foreign_graph

DAMAGE = {
    "relative error": lambda run, mask: run(mask) * 1.001,
    "the largest batch": lambda run, mask: run(mask * 0),
    "longest rows": lambda run, mask: run(mask) * torch.where((mask == 0).sum(-1) > 63, 1.1, 1.0),
    "inf": lambda run, mask: run(mask) * torch.nan,
}


def adopt(store, graph, **options):
    return featurestore.export_model(store, checkpoint("bert"), plan="cpu", graph=graph, **options)


def test_an_adopted_graph_serves_materialize_after_its_files_have_gone(cli, store, tmp_path, rows):
    file = foreign_graph("bert", tmp_path / "model.onnx")
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="model.onnx_data")
    [export] = cli("export", "--model", checkpoint("bert"), "--plan", "cpu", "--graph", tmp_path, "--json")
    assert export["gate"]["own_rows"] > len(rows) and len(export["gate"]["cases"]) == 8
    file.unlink()
    file.with_name("model.onnx_data").unlink()
    result = featurestore.materialize(store, checkpoint("bert"), backend="onnx", device="cpu")
    assert result.provenance["exporter"] == str(file)
    reference.assert_equal_rows(store, "bert", tmp_path, rows, reference.Text(checkpoint("bert"), 64))


def test_the_report_needs_no_store_and_makes_none(cli, tmp_path):
    graph = foreign_graph("bert", tmp_path / "model.onnx")
    said = cli("export", "--model", checkpoint("bert"), "--graph", graph, "--precision", "int8")
    assert all(words in said for words in ("mean centred cosine", "rows/s", "torch", "--backend onnx --precision int8"))
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_graph_fails_and_is_not_kept(tmp_path, message):
    graph = foreign_graph("bert", tmp_path / "model.onnx", DAMAGE[message])
    short = [dict(row, evidence=row["claim"]) for row in tables.claims(tmp_path, 24)]
    with pytest.raises(ModelError, match=f"fails the parity gate.*{message}"):
        adopt(tables.add(tmp_path, short), graph)
    assert not list((tmp_path / "cache").rglob("model.*"))


def test_a_graph_of_one_shape_fails(store, tmp_path):
    with pytest.raises(ModelError, match="fails the parity gate"):
        adopt(store, foreign_graph("bert", tmp_path / "model.onnx", dynamic=False))


def test_a_file_that_is_no_fitting_graph_is_named(store, tmp_path):
    graph = foreign_graph("bert", tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="no output for the mean-l1 view"):
        adopt(store, graph, layers=[1])
    with pytest.raises(InputError, match="has no text tower"):
        featurestore.export_model(store, checkpoint("vit"), plan="cpu", graph=graph)
    graph.write_bytes(graph.read_bytes()[:5000])
    with pytest.raises(InputError, match="is truncated"):
        adopt(store, graph)
    with pytest.raises(InputError, match="no graph at"):
        adopt(store, tmp_path / "absent.onnx")


@pytest.mark.parametrize(
    ("precision", "noise", "passes"),
    [("fp16", 0.03, True), ("fp16", 0.06, False), ("int8", 0.18, True), ("int8", 0.23, False)],
)
def test_the_cosine_is_taken_about_the_centre(precision, noise, passes):
    random = np.random.default_rng(0)
    want = 1000 + random.normal(size=(64, 256))  # raw cosines would be 1 to seven places
    got = want + noise * random.normal(size=want.shape)
    verdict = judge(precision, {"rows": ({"mean": got}, {"mean": want})}, {"mean": want})
    assert (verdict.passed, verdict.figure) == (passes, pytest.approx(tables.centred_cosine(got, want)))


def test_a_good_mean_does_not_hide_one_broken_length():
    want = np.random.default_rng(0).normal(size=(200, 32))
    cases = {"rows": ({"mean": want}, {"mean": want}), "longest": ({"mean": want[:1]}, {"mean": want[1:2]})}
    verdict = judge("int8", cases, {"mean": want})
    assert verdict.figure > 0.98 and not verdict.passed and verdict.worst_case == "longest"


def test_an_exporter_that_fails_prints_nothing(capfd):
    import torch

    from featurestore.engine.onnx.graph.tracing import hushed

    class Branching(torch.nn.Module):
        def forward(self, values):
            return values if values.sum() > 0 else -values

    with pytest.raises(Exception, match="data-dependent"), hushed():
        torch.export.export(Branching(), (torch.ones(2),))
    assert capfd.readouterr() == ("", "")
