"""The newer packed families under their presets, in half precision and in training. tests/conformance has fp32."""

import numpy as np
import pytest
import torch
from PIL import Image

import featurestore
from featurestore.generative.losses import Example, answer_losses
from tests.conformance.building import write_checkpoint
from tests.conformance.reference import Joint
from tests.conformance.shrinking import Size
from tests.engine import tables
from tests.models.tiny import CPU, settings_of

pytestmark = pytest.mark.slow

SIZE = Size(64, small_images=False)


@pytest.mark.parametrize(
    ("preset", "kind", "name"),
    [("qwen3-vl", "joint", "mm_claim"), ("gemma3-1b", "text", "evidence"), ("modernbert", "text", "evidence")],
)
def test_half_precision_runs_packed(store, tmp_path, preset, kind, name):
    write_checkpoint(featurestore.presets()[preset].model_type, kind, SIZE, tmp_path / "tiny")
    options = dict(weights=tmp_path / "tiny", inputs=name)
    done = featurestore.materialize(store, preset, precision="bf16", **options)
    assert done.provenance["check"]["path"].startswith("packed")
    featurestore.materialize(store, preset, name="exact", precision="fp32", **options)
    half, exact = (np.stack(list(tables.vectors(store, f"{one}:{name}").values())) for one in (preset, "exact"))
    assert tables.relative_error(half, exact) < 0.05


def test_qwen3_vl_trains_on_the_loss_of_plain_transformers(tmp_path):
    reference = Joint(write_checkpoint("qwen3_vl", "joint", SIZE, tmp_path), tmp_path)
    image = Image.radial_gradient("L").resize((64, 96)).convert("RGB")
    model = settings_of("qwen3-vl", tmp_path, precision="fp32").open()
    model.load_with_head(CPU)
    [prompt] = model.prompts([[model.picture(image), "the river"]])
    with torch.no_grad():
        logits = reference.whole(**reference.inputs(image, "the river")).logits[0, -1]
        torch.testing.assert_close(answer_losses(model, [Example(prompt, np.array([7]))])[0], -logits.log_softmax(0)[7])
    assert 1200 < model.picture(Image.new("RGB", (2000, 1500))).tokens <= 1280
