"""The CPU's fast layers against torch's own, in float64."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm

pytest.importorskip("numba", reason="it is installed on x86-64 alone")

from benchmarks.processes import AVX2
from featurestore.engine.torch.backend import ComputePath, TorchBackend
from featurestore.engine.torch.kernels.cpu_linears import WidenedKernel, use_kernel
from featurestore.engine.torch.kernels.cpu_norms import NormKernel, use_norm_kernel
from featurestore.engine.torch.kernels.fused import launching, tokenwise, varlen
from featurestore.models.presets import Preset
from featurestore.models.quantization.row_scaled import RowScaledLinear
from featurestore.models.settings import ModelOptions, resolve_settings
from featurestore.models.views import View
from featurestore.util.runtimes import torch_compat
from tests.engine.flash import written_out
from tests.engine.tiny import checkpoint

ACTIVATIONS = {"none": torch.nn.Identity(), "gelu": F.gelu, "gelu_tanh": torch.nn.GELU("tanh"), "silu": F.silu}
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(params=[1, 3], ids=["alone", "shared"])
def threads(request, monkeypatch):
    """Kernels run on the calling thread, or on a team however little work they have."""
    monkeypatch.setattr(launching, "LEAST_SHARED_WORK", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield request.param
    torch.set_num_threads(before)


def test_each_thread_of_the_team_gets_its_share_and_errors_come_back(threads):
    shares = []
    torch_compat.on_all_threads(lambda *share: shares.append(share))
    count = threads if torch_compat.HAS_THREAD_TEAM else 1
    assert sorted(shares) == [(share, count) for share in range(count)]
    with pytest.raises(ZeroDivisionError):
        torch_compat.on_all_threads(lambda share, shares: 1 / (shares - 1 - share))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_products_are_scaled_shifted_and_activated(name, threads):
    extremes = torch.tensor([-1e30, -1e4, -90, -30, 30, 90, 1e4, 1e30]).repeat(10)
    products = torch.cat([torch.linspace(-12, 12, 4000), extremes]).view(-1, 80)
    scales = torch.rand(len(products)) + 0.5
    bias = torch.randn(80)
    want = ACTIVATIONS[name](products.double() * scales[:, None] + bias)
    tokenwise.finish(products, name, scales, bias)
    torch.testing.assert_close(products, want.float(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_level_is_the_nearest_and_the_peak_takes_the_last(dtype, threads):
    rows = (torch.randn(7, 48) * torch.logspace(-6, 6, 7)[:, None]).to(dtype)
    levels, scales = tokenwise.quantize(rows)
    torch.testing.assert_close(scales, rows.float().abs().amax(1) / 127)
    assert (levels.double() - 128 - rows.double() / scales[:, None]).abs().max() <= 0.5001
    assert (tokenwise.quantize(0 * rows)[0] == 128).all()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize(
    "layer", [torch.nn.LayerNorm(48), torch.nn.LayerNorm(48, 0.5, bias=False), LlamaRMSNorm(48, 0.5)], ids=repr
)
def test_norms(layer, dtype, threads):
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_()
    rows = (torch.randn(2, 5, 48) + 20).to(dtype)
    want = layer(rows.float()).to(dtype)
    with ExitStack() as undo:
        use_norm_kernel(layer, dtype, undo)
        assert isinstance(layer.forward, NormKernel)
        torch.testing.assert_close(layer(rows), want, rtol=4 * torch.finfo(dtype).eps, atol=3e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 20), (False, None), (False, 20)])
def test_one_sequence_is_shared_among_threads_and_sharp_scores_stay_finite(causal, window, dtype, threads):
    query, key, value = (torch.randn(70, heads, 32).to(dtype) for heads in (3, 1, 1))
    offsets = torch.tensor([0, 70], dtype=torch.int32)
    for scale in (0.25, 1000):
        got = varlen.attend(query, key, value, offsets, offsets, causal=causal, scale=scale, window=window)
        want = written_out(query, key, value, causal, window, scale)
        assert (got - want).abs().max() < (1e-3 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_a_number_that_is_not_finite_reaches_its_own_rows_output_and_no_other(bad, dtype):
    torch.manual_seed(0)
    clean = torch.randn(6, 32).to(dtype)
    rows = clean.clone()
    rows[4, 17] = bad
    layer = RowScaledLinear(torch.nn.Linear(32, 32).requires_grad_(False), "int8")
    offsets = torch.tensor([0, 4, 5, 6], dtype=torch.int32)
    with ExitStack() as undo:
        use_kernel(layer, undo)
        layer.forward.activation = "gelu"
        outputs = [layer(rows), NormKernel(torch.nn.LayerNorm(32), dtype)(rows)]
    for place in range(3):
        given = [(rows if place == each else clean)[:, None] for each in range(3)]
        outputs.append(varlen.attend(*given, offsets, offsets, causal=False, scale=1, window=None)[:, 0])
    for output in outputs:
        assert output.isfinite().all(1).tolist() == [True, True, True, True, False, True]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("width", [5, 32])
def test_without_avx512_the_activation_follows_the_product(name, width, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    layer = torch.nn.Linear(8, width).requires_grad_(False)
    rows = torch.randn(2, 3, 8) * torch.tensor([[1], [4], [100]])
    want = ACTIVATIONS[name](layer(rows))
    with ExitStack() as undo:
        use_kernel(layer, undo)
        layer.forward.activation = name
        torch.testing.assert_close(layer(rows), want)


@pytest.mark.slow
def test_the_kernels_hold_when_compiled_for_avx2():
    chosen = "(sharp_scores or each_level or scaled_shifted or int8_kernel) and not alone"
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-p", "no:cacheprovider", "-k", chosen]
    done = subprocess.run(command, env=os.environ | AVX2, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def add_one(numbers, share, shares):
    numbers[share] += 1


@pytest.mark.parametrize("damaged", ["*.nbc", "*.nbi"])
def test_a_damaged_cache_of_compiled_kernels_is_made_again(damaged, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    numbers = torch.zeros(1)
    launching.FusedKernel(add_one)(numbers, work=0)
    [file] = tmp_path.rglob(damaged)
    file.write_bytes(file.read_bytes()[:40])
    launching.FusedKernel(add_one)(numbers, work=0)
    assert numbers.item() == 2
    assert file.stat().st_size > 40


@pytest.mark.parametrize("free", [1e12, 0])
def test_nf4_weights_are_expanded_once_if_memory_allows(free, monkeypatch):
    settings = resolve_settings("m", Preset("", str(checkpoint("bert"))), None, ModelOptions(precision="nf4"))
    model = settings.open()
    backend = TorchBackend(model, torch.device("cpu"), settings.traits)
    prompts = model.prompts([["the river " * 12]])
    monkeypatch.setattr("featurestore.engine.torch.kernels.cpu_setup.free_memory", lambda device: free)
    with torch.inference_mode():
        want = backend.use(ComputePath()).embed(prompts, [View("mean")])["mean"]
        runner = backend.use(ComputePath("packed", "onednn"))
        if free:
            monkeypatch.delattr("featurestore.engine.torch.kernels.cpu_linears.dequantized")
        got = runner.embed(runner.collate(prompts), [View("mean")])["mean"]
    assert torch.from_numpy(got - want).norm() < 0.03 * torch.from_numpy(want).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 50])
def test_a_widened_layer_rounds_the_exact_product_once(dtype, count):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 32, dtype=dtype).requires_grad_(False)
    rows = torch.randn(2, count, 64, dtype=dtype)
    want = rows.double() @ layer.weight.double().T + layer.bias.double()
    torch.testing.assert_close(WidenedKernel(layer)(rows), want.to(dtype))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("count", [1, 50])
def test_the_int8_kernel_multiplies_the_codes_and_gives_its_weight_back(count, bias):
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 32, bias).requires_grad_(False)
    linear.weight[0] = 1  # beside a row of ones, the largest products that there are
    layer = RowScaledLinear(linear, "int8")
    codes = layer.weight.clone()
    with ExitStack() as undo:
        use_kernel(layer, undo)
        layer.forward.shares_bytes = bias
        for scale in (1e-3, 1e3):  # the second input must not meet the first one's bytes
            levels = torch.randint(-127, 128, (2, count, 64)).float()
            levels[..., 0] = 127
            levels[0, 0] = 127
            want = (scale * levels.double()) @ (codes.double().T * layer.scales) + (linear.bias if bias else 0)
            torch.testing.assert_close(layer(scale * levels), want.float(), rtol=1e-5, atol=1e-4 * scale)
    assert torch.equal(layer.weight, codes)


@pytest.mark.parametrize(("precision", "free"), [("bf16", 1e12), ("bf16", 0), ("int8", 1e12), ("nf4", 1e12)])
def test_a_cpu_without_bf16_computes_in_float32_if_memory_allows(precision, free, monkeypatch):
    def vectors(path):
        settings = resolve_settings("m", Preset("", str(checkpoint("bert"))), None, ModelOptions(precision=precision))
        model = settings.open()
        runner = TorchBackend(model, torch.device("cpu"), settings.traits).use(path)
        prompts = model.prompts([["the river " * 12], ["an old bridge"]])
        with torch.inference_mode():
            return model.dtype, torch.from_numpy(runner.embed(runner.collate(prompts), [View("mean")])["mean"])

    _, want = vectors(ComputePath())
    monkeypatch.setattr("featurestore.models.precision.cpu_has", lambda feature: False)
    monkeypatch.setattr("featurestore.engine.torch.kernels.cpu_setup.free_memory", lambda device: free)
    dtype, got = vectors(ComputePath("packed", "onednn"))
    assert dtype == (torch.float32 if free else torch.bfloat16)
    assert (got - want).norm() < 0.03 * want.norm()
