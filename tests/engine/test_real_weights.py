"""The law on the presets' published weights."""

import numpy as np
import pytest

from featurestore import FstoreWarning, materialize, presets
from featurestore.models.precision import obstacle
from featurestore.models.recipe import PRECISIONS
from featurestore.util.runtimes.devices import choose_device
from tests.engine import reference, tables
from tests.engine.flash import use_flash

pytestmark = pytest.mark.weights


def plain(name):
    source = presets()[name].source
    if name in ("minilm", "e5"):
        from sentence_transformers import SentenceTransformer

        pipeline = SentenceTransformer(source, device="cpu")
        return lambda images, text: {"sentence": pipeline.encode(text, prompt="query: " if name == "e5" else None)}
    if name == "smolvlm":
        return reference.Chat(source, 8192, {"do_image_splitting": False})
    if name == "siglip2":
        towers = reference.Dual(source)
        return lambda images, text: towers(images, text.lower())
    if name == "dinov2":
        return reference.Vision(source)
    return reference.Dual(source) if name == "siglip-base" else reference.Text(source, 8192)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("e5", ["claim"]),
        ("modernbert", ["claim", "evidence"]),
        ("siglip2", ["claim", "claim_image"]),
        ("dinov2", ["claim_image"]),
    ],
)
def test_the_newer_presets_equal_the_one_row_result(tmp_path, name, inputs):
    rows = tables.claims(tmp_path, count=4)
    rows[0]["claim"] = rows[0]["claim"].title()
    store = tables.add(tmp_path, rows)
    assert materialize(store, name, precision="fp32", inputs=inputs).provenance["check"]["failed"] == []
    reference.assert_equal_rows(store, name, tmp_path, rows, plain(name))


@pytest.mark.parametrize("name", ["smolvlm", "smollm2", "siglip-base", "minilm"])
def test_fp32_equals_the_one_row_result_and_bf16_stays_close(store, rows, tmp_path, name):
    materialize(store, name, precision="fp32")
    reference.assert_equal_rows(store, name, tmp_path, rows, plain(name))
    materialize(store, name, precision="bf16", name="half", inputs="evidence")
    half, full = (np.stack(list(tables.vectors(store, f"{one}:evidence").values())) for one in ("half", name))
    assert tables.centred_cosine(half, full) > 0.999


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["smolvlm", "smollm2", "siglip-base", "minilm"])
def test_rounding_passes_the_check(store, name, precision):
    if problem := obstacle(precision, choose_device()):
        pytest.skip(problem)
    inputs = {"smolvlm": ["mm_claim"], "siglip-base": ["claim", "claim_image"]}.get(name, ["claim"])
    check = materialize(store, name, precision=precision, inputs=inputs, splits="test").provenance["check"]
    print(name, precision, check)
    assert check["failed"] == []
    assert check["path"] != "one-row"


@pytest.mark.parametrize("fault", ["misaligned mask", "leak"])
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_faults_fail_the_check_on_real_weights(store, monkeypatch, fault, precision):
    use_flash(monkeypatch, fault)
    with pytest.warns(FstoreWarning, match="packed.flash is off by"):
        materialize(store, "smollm2", precision=precision, inputs="claim")
