"""The CUDA path: flash attention, compiled layers and every precision, against the CPU's float32."""

import math

import pytest
import torch

from featurestore import materialize
from featurestore.engine.torch.checking import checked_runner
from featurestore.models.precision import obstacle
from tests.engine import tables
from tests.engine.tiny import HEAD_SIZES, checkpoint
from tests.models import tiny as presets

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::featurestore.FstoreWarning")]
INPUTS = {"idefics3": "mm_evidence", "windowed": "mm_text", "roberta": "evidence", "tiny-siglip": "claim_image"}
FLOORS = {"fp32": 0.999999, "fp16": 0.9999, "bf16": 0.999, "int8": 0.98, "fp8": 0.9, "nf4": 0.7}


def compare_with_the_cpu(store, model, input, precision, compiled=False):
    """Gives the path that the card took."""
    if problem := obstacle(precision, torch.device("cuda")):
        pytest.skip(problem)
    torch.compiler.reset()
    materialize(store, model, name="cpu", precision="fp32", device="cpu", inputs=input)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checked_runner.CheckedRunner, "compile_next", compiled)
        patch.setattr(checked_runner, "COMPILE_SECONDS", math.inf)
        done = materialize(store, model, name="card", precision=precision, device="cuda", inputs=input, force=True)
    got, want = (store.read(f"{name}:{input}").vectors for name in ("card", "cpu"))
    assert tables.centred_cosine(got, want) > FLOORS[precision]
    assert precision != "fp32" or tables.relative_error(got, want) < 1e-4
    assert done.provenance["check"]["failed"] == []
    return done.provenance["check"]["path"]


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("precision", FLOORS)
def test_the_card_agrees_with_the_cpu(store, name, precision):
    path = compare_with_the_cpu(store, checkpoint(name), INPUTS[name], precision)
    assert ("flash" in path) == (precision != "fp32" and name != "tiny-siglip")


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "nf4"])
def test_compiled_layers_agree_with_the_cpu(store, precision):
    """This model has both kinds of layer."""
    assert (
        compare_with_the_cpu(store, checkpoint("idefics3"), "mm_evidence", precision, True) == "packed+flash+compiled"
    )


@pytest.mark.parametrize("name", ["odd-heads", *(f"head-{size}" for size in HEAD_SIZES)])
def test_flash_at_real_head_sizes(store, name):
    assert compare_with_the_cpu(store, checkpoint(name), "mm_text", "fp16") == "packed+flash"


def test_a_towers_windows_go_through_flash(store):
    assert compare_with_the_cpu(store, presets.checkpoint("qwen2.5-vl"), "mm_claim", "fp16") == "packed+flash"
