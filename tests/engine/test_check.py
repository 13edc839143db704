"""A fast path proves itself before a job stores anything, and a job survives one that is wrong or broken."""

import itertools
import warnings
from functools import partial

import pytest
import torch
from PIL import Image

from featurestore import FstoreError, FstoreWarning, materialize
from featurestore.engine import encoder
from featurestore.engine.torch import backend as torch_backend
from featurestore.engine.torch.checking import checked_runner
from featurestore.engine.torch.kernels import attention
from featurestore.engine.torch.pace import Pace
from featurestore.engine.torch.runners import OneRowRunner, PackedRunner
from tests.engine import reference
from tests.engine.flash import use_flash
from tests.engine.processors import needs_x86
from tests.engine.tiny import checkpoint
from tests.expected import may_warn
from tests.models import tiny as presets

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def job(store, rows, tmp_path):
    """Runs a tiny text model, holds its vectors to plain transformers', and gives its check and its warnings."""

    def run(name="windowed", limit=256, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FstoreWarning)
            materialize(store, checkpoint(name), precision="fp32", device="cpu", force=True, **options)
        reference.assert_equal_rows(store, name, tmp_path, rows, reference.Text(checkpoint(name), limit))
        said = [str(each.message) for each in caught if each.category is FstoreWarning]
        assert not any("\n" in line for line in said)
        return store.read(f"{name}:claim", "train").version.provenance["check"], said

    return run


@pytest.fixture
def compiler(monkeypatch):
    """Lets a CPU compile, after a job's first batches. The test says what compiling makes of a layer."""
    monkeypatch.setattr(torch_backend, "can_compile", lambda model: True)
    monkeypatch.setattr(torch_backend, "CPU_TOKENS", 8)
    monkeypatch.setattr(checked_runner, "COMPILE_SECONDS", 0)
    return lambda wrap: monkeypatch.setattr(torch, "compile", lambda forward, dynamic: wrap(forward))


def raising(*arguments, **options):
    raise RuntimeError("No C compiler\nand a long story")


@pytest.mark.parametrize(("name", "limit"), [("windowed", 256), ("qwen2", 256), ("odd-heads", 512)])
def test_a_right_kernel_passes(job, monkeypatch, name, limit):
    use_flash(monkeypatch)
    check, said = job(name, limit)
    assert (check["path"], said) == ("packed+flash", [])
    assert 0 < check["error"] < 1e-5


def test_heads_that_flash_cannot_take_never_reach_it(job, monkeypatch):
    use_flash(monkeypatch)
    check, said = job("huge-heads")
    assert ("flash" in check["path"], said) == (False, [])


@pytest.mark.parametrize("fault", ["misaligned mask", "lost window", "leak", "raises"])
def test_a_wrong_kernel_is_dropped(job, monkeypatch, fault):
    use_flash(monkeypatch, fault)
    check, [warning] = job()
    assert check["failed"] == ["packed+flash"]
    assert check["path"].startswith("packed")
    assert "packed+flash" in warning


def test_a_lost_window_shows_on_rows_shorter_than_it(store, monkeypatch):
    use_flash(monkeypatch, "lost window")
    with pytest.warns(FstoreWarning, match="is off by"):
        materialize(store, checkpoint("head-72"), precision="bf16", inputs="claim", max_tokens=40)


def test_when_every_fast_path_is_wrong_rows_run_alone(job, monkeypatch):
    monkeypatch.setattr(attention, "_mask", lambda bucket, causal, window, dtype: None)
    monkeypatch.setattr(attention, "_end_to_end", lambda query, *others: query)
    check, [warning] = job()
    assert (check["path"], check["error"]) == ("one-row", 0)
    assert "one-row" in warning


@needs_x86
def test_a_wrong_fused_layer_in_an_image_tower_is_dropped(store, rows, tmp_path, monkeypatch):
    from featurestore.engine.torch.kernels import cpu_layers

    monkeypatch.setitem(cpu_layers.FUSED_ACTIVATIONS, "GELUTanh", "silu")
    with pytest.warns(FstoreWarning, match="packed.onednn is off by"):
        done = materialize(store, checkpoint("idefics3"), precision="fp32", device="cpu", inputs="mm_claim")
    assert done.provenance["check"]["path"] == "packed"
    plain = reference.Chat(checkpoint("idefics3"), 256, {"do_image_splitting": False})
    reference.assert_equal_rows(store, "idefics3", tmp_path, rows, plain)


def test_compiled_layers_are_checked_and_kept(job, compiler):
    compiler(lambda forward: forward)
    check, said = job()
    assert (check["path"].endswith("+compiled"), said) == (True, [])


def test_layers_survive_a_graph_break(job, monkeypatch):
    """The CPU's attention breaks the graph. Only torch's tracer runs here, and not its code generator."""
    monkeypatch.setattr(torch_backend, "can_compile", lambda model: True)
    monkeypatch.setattr(checked_runner.CheckedRunner, "compile_next", True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setenv("FSTORE_DISABLE", "onednn")
    check, said = job(inputs="claim", layers=1)
    assert (check["path"], said) == ("packed+compiled", [])


@pytest.mark.parametrize("broken", [lambda forward: raising, lambda forward: lambda *a, **k: forward(*a, **k).flip(-1)])
def test_a_compile_that_raises_or_is_wrong_is_dropped(job, compiler, broken):
    compiler(broken)
    check, [warning] = job()
    assert "compiled" not in check["path"]
    assert "+compiled" in warning


def test_a_short_job_is_not_compiled(job, compiler, monkeypatch):
    compiler(lambda forward: raising)
    monkeypatch.setattr(encoder.Pace, "seconds_for", lambda self, tokens: 10.0)
    monkeypatch.setattr(checked_runner, "COMPILE_SECONDS", 20)
    assert job()[1] == []


def test_the_pace_leaves_out_warming_up_and_waiting_for_rows():
    pace = Pace()
    for start, end in [(0, 30), (10, 31), (31, 32)]:
        pace.record(100, start, end)
    assert pace.seconds_for(1000) == 0
    pace.record(100, 50, 51)
    assert pace.seconds_for(1000) == pytest.approx(10)


def test_a_path_that_raises_in_the_middle_of_a_job_is_dropped(job, monkeypatch):
    monkeypatch.setattr(torch_backend, "CPU_TOKENS", 30)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    use_flash(monkeypatch)
    calls = itertools.count()
    flash = attention._flash
    monkeypatch.setattr(attention, "_flash", lambda *given: (flash if next(calls) < 20 else raising)(*given))
    check, [warning] = job()
    assert check["failed"] == ["packed+flash"]
    assert "No C compiler" in warning


def test_when_even_the_plainest_path_fails_nothing_is_published(store, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", raising)
    with pytest.raises(FstoreError, match=r"even one row at a time.*No C compiler"):
        materialize(store, checkpoint("llama"), precision="fp32")
    assert store.features() == []


@may_warn("The recipe of llama")
def test_a_pass_is_remembered_for_its_recipe_and_libraries_and_a_failure_is_not(store, monkeypatch):
    plain_runs = []
    launch = OneRowRunner.launch
    monkeypatch.setattr(OneRowRunner, "launch", lambda *given: plain_runs.append(1) or launch(*given))

    def checks(**options):
        plain_runs.clear()
        done = materialize(store, checkpoint("llama"), inputs="claim", force=True, **options)
        check = done.provenance["check"]
        assert check["failed"] or check["remembered"] == (not plain_runs)
        return bool(plain_runs)

    assert [checks(precision="fp32"), checks(), checks(precision="bf16"), checks()] == [True, False, True, False]
    monkeypatch.setattr("featurestore.engine.torch.checking.check._installed", lambda library: "99")
    assert [checks(), checks()] == [True, False]
    use_flash(monkeypatch, "leak")
    for _ in range(2):
        with pytest.warns(FstoreWarning):
            assert checks()


def test_a_speedup_can_be_turned_off(job, monkeypatch):
    monkeypatch.setenv("FSTORE_DISABLE", "packed")
    monkeypatch.setattr(PackedRunner, "launch", raising)
    check, said = job()
    assert (check["path"], said) == ("one-row", [])


@pytest.mark.filterwarnings("error::featurestore.FstoreWarning")
@pytest.mark.parametrize(
    ("preset", "precision"), [("qwen-vl", "nf4"), ("qwen2.5-vl", "fp32"), ("paligemma", "bf16"), ("idefics2", "int8")]
)
def test_the_large_presets_pass_through_flash(store, monkeypatch, preset, precision):
    use_flash(monkeypatch)
    done = materialize(store, preset, weights=presets.checkpoint(preset), precision=precision, inputs="mm_claim")
    assert done.provenance["check"]["path"] == "packed+flash"


def test_a_windowed_tower_attends_once_a_layer(store, tmp_path, monkeypatch, unchecked):
    use_flash(monkeypatch)
    two_way = []
    flash = attention._flash
    monkeypatch.setattr(attention, "_flash", lambda *given: two_way.append(not given[3].causal) or flash(*given))
    Image.new("RGB", (300, 200), "red").save(tmp_path / "0.png")
    materialize(store, "qwen2.5-vl", weights=presets.checkpoint("qwen2.5-vl"), inputs="claim_image", splits="test")
    assert sum(two_way) == 2  # its layers, for the one picture of six windows


def test_doctor_checks_and_times_a_model(cli, monkeypatch):
    monkeypatch.setattr("featurestore.engine.diagnosis.model_trial.TEXTS", 16)
    monkeypatch.setattr("featurestore.engine.diagnosis.model_trial.PHOTOS", 8)
    command = ["doctor", "--model", checkpoint("idefics3"), "--precision", "fp32", "--json"]
    lines = cli(*command)
    assert [line["kind"] for line in lines] == ["model", "path", "speed", "speed", "memory"]
    assert all(line["works"] for line in lines)
    use_flash(monkeypatch, "leak")
    assert [line["name"] for line in cli(*command) if not line["works"]] == ["packed+flash"]
