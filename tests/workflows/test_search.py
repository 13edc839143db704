import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import featurestore
from tests.engine import reference
from tests.engine.tiny import checkpoint
from tests.probes.stores import Lab

pytestmark = pytest.mark.usefixtures("tiny_presets")


def test_by_id_gives_other_rows_with_their_cells(cli, store, rows):
    featurestore.materialize(store, "smollm2", inputs="evidence")
    stored = store.read("smollm2:evidence")
    want = np.argsort(cdist(stored.vectors[3:4], stored.vectors)[0])[1:4]
    hits = cli("search", "smollm2:evidence", "--id", "r3", "-k", 3, "--json")
    assert [(hit["id"], hit["label"], hit["cells"]["claim"]) for hit in hits] == [
        (rows[place]["id"], rows[place]["label"], rows[place]["claim"]) for place in want
    ]
    assert "can't take image" in cli("search", "smollm2:evidence", "--image", "0.png", fails=True)
    assert "one query" in cli("search", "smollm2:evidence", fails=True)


def test_text_finds_images_through_the_shared_space(cli, tmp_path, store, rows):
    featurestore.materialize(store, "siglip-base", inputs="claim_image")
    said = cli("search", "siglip-base:claim_image", "--text", "a red bridge", fails=True)
    cli(*said.split("`")[1].split()[1:])
    dual = reference.Dual(checkpoint("tiny-siglip"))
    pictures = [dual(*reference.shown(tmp_path, row, ["claim_image"]))["projected"] for row in rows]
    want = np.sort(cdist([dual([], "a red bridge")["projected"]], pictures, "cosine")[0])
    hits = featurestore.search(store, "siglip-base:claim_image", text="a red bridge", k=24)
    np.testing.assert_allclose([hit.distance for hit in hits], want, atol=1e-4)
    assert "share no space" in cli("search", "siglip-base:claim_image:mean", "--text", "a", fails=True)
    assert "r2 " in cli("search", "siglip-base:claim_image", "--image", "2.png", "-k", 1)
    with Image.open(tmp_path / "2.png") as opened:
        for image in (opened, (tmp_path / "2.png").read_bytes()):
            (hit,) = featurestore.search(store, "siglip-base:claim_image", image=image, k=1)
            assert hit.cells["claim_image"].endswith("2.png")


def test_a_rows_own_image_and_text_find_it_with_no_model(tmp_path, store, rows, computed):
    featurestore.materialize(store, "smolvlm", inputs="mm_evidence")
    computed.clear()
    query = dict(text=rows[5]["evidence"], image=tmp_path / rows[5]["evidence_image"])
    (hit,) = featurestore.search(store, "smolvlm:mm_evidence", k=1, **query)
    assert (hit.id, hit.distance, computed) == ("r5", 0, [])


def test_several_queries_and_a_filter_equal_scipy(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.store.io.blocks.BLOCK_BYTES", 2**10)
    lab = Lab(tmp_path)
    vectors = lab.vectors["good:claim"]
    passing = [n for n, row in enumerate(lab.rows) if row["label"] == "yes"]
    found = featurestore.search(lab.store, "good:claim", id=["r10", "r3", "r10"], where="label=yes", k=4)
    for query, hits in zip((10, 3, 10), found, strict=True):
        order = [passing[n] for n in cdist(vectors[[query]], vectors[passing])[0].argsort()]
        assert [hit.id for hit in hits] == [f"r{n}" for n in order if n != query][:4]
    frame = found.to_pandas()
    assert frame["query"].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert frame["claim"].tolist() == [f"claim {name[1:]}" for name in frame["id"]]
    printed = cli("search", "good:claim", "--id", "r10", "--id", "r3", "--where", "label=yes", "-k", 4, "--json")
    assert [[hit["id"] for hit in hits] for hits in printed] == [[hit.id for hit in hits] for hits in found[:2]]


def test_several_texts_load_the_model_once_and_a_hub_id_names_it(store, computed):
    made = featurestore.materialize(store, "smollm2", inputs="evidence")
    assert made.to_pandas()["rows"].sum() == 24
    settings = store.model_settings(store.dataset().name, "smollm2")
    store.save_model_settings(store.dataset().name, "smollm2", settings | {"source": "Org/Model"})
    computed.clear()
    found = featurestore.search(store, "Org/Model:evidence", text=["a new text", "the river 7"], k=1)
    assert computed == [2]
    assert found[1].to_pandas()["id"].tolist() == ["r7"]
    assert store.show("Org/Model:evidence") == store.show("smollm2:evidence")
