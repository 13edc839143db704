"""A sample of `make conformance`: an architecture for each mechanism, and those of the newer presets."""

import pytest

from tests.conformance.trial import try_architecture

pytestmark = pytest.mark.slow

MATCHING = {
    "qwen3_vl": "packed, with image features in the first layers",
    "modernbert": "packed, with a window on both sides",
    "gemma3_text": "packed, with windows in some layers",
    "dinov3_vit": "no Pillow processor, and a `base_model` that is only a part",
    "dinov2_with_registers": "patches after class and register tokens",
    "data2vec-text": "positions that start after the padding row",
    "marian": "tensors that only the saving class reads back",
    "altclip": "towers of different widths",
    "blip-2": "a processor that places its images itself",
    "depth_anything": "states in the image encoder alone",
}


@pytest.mark.parametrize("model_type", MATCHING)
def test_it_equals_plain_transformers(tmp_path, model_type):
    outcome = try_architecture(model_type, tmp_path)
    assert (outcome.status, outcome.note) == ("match", ""), outcome.trace


def test_a_model_that_needs_more_than_a_row_is_refused_in_a_sentence(tmp_path):
    outcome = try_architecture("bros", tmp_path)
    assert (outcome.status, outcome.note) == ("refused", "MODEL doesn't run on a text alone: You have to specify bbox")


def test_wrong_positions_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.models.families.bert.Family.positions", lambda self, prompt: prompt.ids * 0)
    assert try_architecture("bert", tmp_path).status == "differs"
