"""The law on the presets' published weights."""

import numpy as np
import pytest

from featurestore import materialize, presets
from tests.engine import reference, tables

pytestmark = pytest.mark.weights


def plain(name):
    source = presets()[name].source
    if name == "minilm":
        from sentence_transformers import SentenceTransformer

        pipeline = SentenceTransformer(source, device="cpu")
        return lambda images, text: {"sentence": pipeline.encode(text)}
    if name == "smolvlm":
        return reference.Chat(source, 8192, {"do_image_splitting": False})
    return reference.Text(source, 8192) if name == "smollm2" else reference.Dual(source)


@pytest.mark.parametrize("name", ["smolvlm", "smollm2", "siglip-base", "minilm"])
def test_fp32_equals_the_one_row_result_and_bf16_stays_close(store, rows, tmp_path, name):
    materialize(store, name, precision="fp32")
    reference.assert_equal_rows(store, name, tmp_path, rows, plain(name))
    materialize(store, name, precision="bf16", name="half", inputs="evidence")
    half, full = (np.stack(list(tables.vectors(store, f"{one}:evidence").values())) for one in ("half", name))
    assert tables.centred_cosine(half, full) > 0.999
