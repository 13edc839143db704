"""A last layer skips the tokens that no view reads."""

import numpy as np
import pytest
import torch

from featurestore import FstoreWarning, materialize
from featurestore.engine.torch import last_layer
from featurestore.engine.torch.backend import ONE_ROW, ComputePath, TorchBackend
from featurestore.models.presets import Preset
from featurestore.models.settings import ModelOptions, resolve_settings
from featurestore.models.views import View
from tests.engine.processors import needs_x86
from tests.engine.tiny import checkpoint

TEXTS = ["the river rose in the night", "the river rose in the night and fell", "an old bridge was closed"]


@pytest.mark.parametrize(
    ("name", "views", "skips"),
    [
        ("bert", "cls last mean-l1", True),
        ("bert", "cls mean", False),
        ("llama", "last cls", True),
        ("sentence-cls", "sentence", True),
        ("sentence-cls", "sentence", False),
    ],
)
def test_views_equal_the_one_row_paths(name, views, skips):
    settings = resolve_settings("m", Preset("", str(checkpoint(name))), None, ModelOptions(precision="fp32"))
    model = settings.open()
    backend = TorchBackend(model, torch.device("cpu"), settings.traits)
    if model.sentence_head and not skips:
        model.sentence_head.steps[0].pooling_mode = "mean"
    prompts = model.prompts([[text] for text in TEXTS])

    @torch.inference_mode()
    def embed(runner):
        return runner.embed(runner.collate(prompts), [View.parse(view) for view in views.split()])

    want = embed(backend.use(ONE_ROW))
    runner = backend.use(ComputePath("packed", "onednn"))
    counts = []
    *_, final = (part for part in model.blocks()[-1].modules() if isinstance(part, torch.nn.Linear))
    final.register_forward_pre_hook(lambda part, inputs: counts.append(inputs[0].shape[1]))
    for view, vectors in embed(runner).items():
        np.testing.assert_allclose(vectors, want[view], atol=1e-4)
    assert (counts[0] <= 2 * len(TEXTS)) == skips


@needs_x86
def test_the_path_check_meets_the_skipping(store, tmp_path, monkeypatch):
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(last_layer, "Kept", lambda tokens, among, kept=last_layer.Kept: kept(tokens[:1], among))
    with pytest.warns(FstoreWarning, match=r"packed\+onednn is off"):
        materialize(store, checkpoint("llama"), inputs=["claim"], views=["last"], precision="fp32", device="cpu")
