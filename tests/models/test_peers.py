"""A speed ratio means something only if the peer does the same job."""

import numpy as np
import pytest

import featurestore
from benchmarks.peers import Row, peers_of
from benchmarks.trios import mocheg_like
from featurestore.models.settings import ModelSettings
from tests.models.tiny import CPU, checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["idefics2", "paligemma", "qwen2.5-vl", "qwen-vl"])
def test_the_benchmarks_loop_gives_the_stored_vectors(tmp_path, preset):
    store = featurestore.open(tmp_path / "store")
    table = store.add_dataset("rows", mocheg_like(tmp_path, 3)).dataset
    featurestore.materialize(store, preset, weights=checkpoint(preset), inputs="mm_claim", precision="fp32")
    settings = ModelSettings.from_json(store.model_settings("rows", preset))
    rows = [Row((image.location,), text) for image, text in table.shown("mm_claim", "train", np.arange(3))]
    vectors = peers_of(settings, CPU)[0](settings, CPU).embed(rows, 1)
    # The peer resizes with torchvision, which rounds some pixels otherwise than Pillow.
    np.testing.assert_allclose(vectors, store.read(f"{preset}:mm_claim").vectors, atol=1e-3)
