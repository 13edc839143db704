"""Packages of the presets' own weights. `make test-weights` runs these."""

import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import featurestore
from benchmarks.serving import made_up_rows
from benchmarks.serving_peers import MODEL
from featurestore.engine.onnx.standalone.steps import steps_for
from featurestore.models.settings import ModelOptions, resolve_settings
from tests.serving import shop

pytestmark = pytest.mark.weights


def test_a_package_of_minilm_gives_the_runs_answers_and_sentence_transformers_vectors(tmp_path):
    rows = made_up_rows()
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("requests", rows)
    featurestore.materialize(store, "minilm", precision="fp32")
    [run] = featurestore.logistic(store, "minilm:text")
    made = featurestore.package(store, run, tmp_path / "made")
    assert made.encoders == {"minilm": "ONNX in fp32"}
    model = featurestore.load(shutil.move(made.folder, tmp_path / "moved"))
    result = model.predict(shop.scored_rows(rows, run))
    shop.assert_same_answers(result.predicted, result.probabilities, run)

    texts = ["Où est ma carte ?", "my card " * 400]
    inputs, _ = model.inputs(texts)
    np.testing.assert_allclose(inputs.vectors[0], SentenceTransformer(MODEL, device="cpu").encode(texts), atol=1e-5)


def test_siglips_texts_and_images_are_prepared_without_transformers(tmp_path):
    preset = featurestore.presets()["siglip-base"]
    model = resolve_settings("siglip-base", preset, None, ModelOptions(precision="fp32")).open()
    steps = steps_for("text", model, [(row["text"],) for row in made_up_rows()[:100]], tmp_path)
    assert steps.fixed_length == 64
    assert steps_for("image", model, [], tmp_path).size == (224, 224)
