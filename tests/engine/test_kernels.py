"""The parts of the GPU path that a CPU can check."""

import pytest
import torch

from featurestore import materialize
from featurestore.engine.torch import pack
from featurestore.engine.torch.backend import ComputePath, TorchBackend
from featurestore.engine.torch.kernels import attention
from featurestore.models.presets import Preset
from featurestore.models.quantization.row_scaled import RowScaledLinear, quantize_weight
from featurestore.models.settings import ModelOptions, resolve_settings
from tests.engine import reference
from tests.engine.tiny import checkpoint


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.02), ("fp8", 0.06)])
@pytest.mark.parametrize("count", [1, 50])
def test_row_scaled_layers_follow_the_float_layer(precision, tolerance, count):
    if precision == "fp8" and torch.__version__ < "2.14":
        pytest.skip("torch 2.11 takes row scales on a card alone")
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 32).requires_grad_(False)
    rows = torch.randn(2, count, 64) * torch.logspace(-2, 3, count)[:, None]
    errors = (RowScaledLinear(linear, precision)(rows) - linear(rows)).norm(dim=-1) / linear(rows).norm(dim=-1)
    assert 0 < errors.max() < tolerance


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.slow
def test_layers_with_flash_attention_compile_whole_and_once(precision):
    """Tensors without data go through the real flash call's shape rules."""
    model = resolve_settings(
        "m", Preset("", str(checkpoint("windowed"))), None, ModelOptions(precision=precision)
    ).open()
    TorchBackend(model, torch.device("cpu"), model.describe(model.checkpoint)).use(ComputePath("packed", "flash"))
    model.network.to("meta")
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for block in model.blocks():
        block.forward = torch.compile(block.forward, dynamic=True, fullgraph=True, backend=recording)
    for texts in (["the river " * 20, "the bridge " * 9], ["a storm " * 30, "a storm", "old", "a city " * 5]):
        packed = pack.pack(model, model.prompts([[text] for text in texts]))
        layout = attention.varlen(packed, True, torch.device("meta"))
        with torch.inference_mode():
            embeddings = torch.empty(len(packed.ids), 64, device="meta")
            states = model.forward(embeddings, torch.from_numpy(packed.positions).to("meta"), [], None, pack=layout)
        assert states.layers[None].shape == (1, len(packed.ids), 64)
    assert len(graphs) == 1


@pytest.mark.slow
def test_two_lanes_give_the_one_row_vectors_and_restore_the_thread_count(store, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.engine.torch.backend.CPU_TOKENS", 50)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        materialize(store, checkpoint("idefics3"), precision="fp32", device="cpu", layers=1)
        after = torch.get_num_threads()
    finally:
        torch.set_num_threads(before)
    assert after == 2
    plain = reference.Chat(checkpoint("idefics3"), 256, {"do_image_splitting": False})
    reference.assert_equal_rows(store, "idefics3", tmp_path, rows, plain)


def test_without_vnni_no_two_neighbouring_codes_can_saturate(monkeypatch):
    monkeypatch.setattr("featurestore.models.quantization.row_scaled.int8_pairs_saturate", lambda: True)
    torch.manual_seed(0)
    weight = torch.cat([torch.randn(200, 64), torch.ones(1, 64), -torch.ones(1, 64)])
    codes, scales = quantize_weight(weight, "int8")
    assert 255 * codes.int().view(-1, 2).sum(-1).abs().max() <= torch.iinfo(torch.int16).max
    assert ((codes * scales.T - weight).norm(dim=-1) / weight.norm(dim=-1)).max() < 0.02
