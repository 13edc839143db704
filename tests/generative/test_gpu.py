import numpy as np
import pytest

import featurestore
from tests.generative.reference import WORDINGS, saved_rows, small_fixtures
from tests.models.tiny import checkpoint

pytestmark = [pytest.mark.gpu, small_fixtures]


@pytest.mark.parametrize("preset", ["mistral", "paligemma", "qwen-vl", "llava"])
def test_likelihoods_on_cuda_are_near_the_cpu_s(store, prompt, preset):
    def likelihoods(**options):
        [run] = featurestore.zero_shot(store, checkpoint(preset), prompt=prompt, wordings=WORDINGS, **options)
        return np.array([row["log_probabilities"] for row in saved_rows(run).values()])

    assert likelihoods(device="cuda", precision="bf16") == pytest.approx(
        likelihoods(device="cpu", precision="fp32"), rel=0.03
    )


def test_qlora_on_cuda_lowers_the_loss(store, prompt, tmp_path):
    options = dict(prompt=prompt, out=tmp_path / "tuned", lr=1e-2, max_steps=8, validations=2, generate=True)
    [run] = featurestore.finetune(store, checkpoint("paligemma-pt-224"), device="cuda", **options)
    assert run.curves["val_loss"][-1] < run.curves["val_loss"][0]
