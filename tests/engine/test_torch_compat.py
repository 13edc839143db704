"""Each private torch call and its public fallback give the same numbers."""

import pytest
import torch

from featurestore.util.runtimes import torch_compat

ADAM = dict(lr=0.1, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False)


@pytest.fixture(params=[True, False], ids=["private", "public"], autouse=True)
def form(request, monkeypatch):
    torch.manual_seed(0)
    if not request.param:
        for name in ("HAS_INT8_PRODUCT", "HAS_ONEDNN", "HAS_FUSED_ADAM"):
            monkeypatch.setattr(torch_compat, name, False)


def test_int8_products_are_exact():
    left, right = torch.randint(-127, 128, (2, 32, 32), dtype=torch.int8)
    assert torch.equal(torch_compat.int8_product(left, right), left.int() @ right.int())


def test_a_limit_to_avx2_hides_the_processors_features(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert not any(map(torch_compat.cpu_has.__wrapped__, ("avx512_bf16", "avx512_vnni", "amx_tile")))


def test_the_fp8_fallback_scales_rows_and_columns(monkeypatch):
    monkeypatch.setattr(torch_compat, "HAS_SCALED_PRODUCT", False)
    left, right = torch.randn(2, 16, 16).to(torch.float8_e4m3fn)
    scales = torch.rand(16, 1)
    got = torch_compat.fp8_product(left, right, scales, scales.T, torch.float32)
    torch.testing.assert_close(got, (left.float() * scales) @ (right.float() * scales.T))


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("none", torch.nn.Identity()),
        ("gelu", torch.nn.GELU()),
        ("gelu_tanh", torch.nn.GELU("tanh")),
        ("silu", torch.nn.SiLU()),
    ],
)
@torch.no_grad()
def test_linear_layers_apply_their_activation(name, activation):
    layer = torch.nn.Linear(8, 5)
    rows = torch.randn(3, 8) * torch.tensor([[1], [4], [100]])
    got = torch_compat.onednn_linear(rows, torch_compat.onednn_weight(layer.weight), layer.bias, name)
    torch.testing.assert_close(got, activation(layer(rows)))


def test_adam_steps_as_torchs_optimizer_does():
    ours = torch.randn(6)
    theirs = ours.clone()
    optimizer = torch.optim.Adam([theirs], lr=0.1)
    means, squares = torch.zeros(2, 6)
    for step in (1.0, 2.0, 3.0):
        theirs.grad = torch.randn(6)
        torch_compat.adam_step([ours], [theirs.grad], [means], [squares], [torch.tensor(step)], **ADAM)
        optimizer.step()
    torch.testing.assert_close(ours, theirs)
