"""The CUDA path: flash attention, compiled layers and every precision, against the CPU's float32."""

import numpy as np
import pytest
import torch

from featurestore import materialize
from featurestore.engine import torch_backend
from featurestore.models.precision import obstacle
from tests.engine import tables
from tests.engine.tiny import checkpoint

pytestmark = pytest.mark.gpu
INPUTS = {"idefics3": "mm_evidence", "windowed": "mm_text", "roberta": "evidence", "tiny-siglip": "claim_image"}
FLOORS = {"fp32": 0.999999, "fp16": 0.9999, "bf16": 0.999, "int8": 0.98, "fp8": 0.9, "nf4": 0.7}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("precision", FLOORS)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_card_agrees_with_the_cpu(store, monkeypatch, name, precision, compiled):
    if problem := obstacle(precision, torch.device("cuda")):
        pytest.skip(problem)
    if compiled and name != "idefics3":
        pytest.skip("one compiled model covers both kinds of layer")
    torch.compiler.reset()
    monkeypatch.setattr(torch_backend, "WORTH_COMPILING", 0 if compiled else np.inf)
    materialize(store, checkpoint(name), name="cpu", precision="fp32", device="cpu", inputs=INPUTS[name])
    materialize(
        store, checkpoint(name), name="card", precision=precision, device="cuda", inputs=INPUTS[name], force=True
    )
    got, want = (store.read(f"{model}:{INPUTS[name]}").vectors for model in ("card", "cpu"))
    assert tables.centred_cosine(got, want) > FLOORS[precision]
    assert precision != "fp32" or tables.relative_error(got, want) < 1e-4
