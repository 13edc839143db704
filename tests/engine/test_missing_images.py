"""Image files that are away for a while."""

import pytest
from PIL import Image

from featurestore import FstoreError, FstoreWarning, materialize
from tests.engine import tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn


def embed(store, precision="fp32", **options):
    return materialize(store, checkpoint("vit"), precision=precision, inputs="claim_image", **options)


@may_warn("image files are missing")
def test_stored_vectors_outlast_a_missing_file_and_gc(store, tmp_path):
    embed(store)
    before = tables.vectors(store, "vit:claim_image")
    (tmp_path / "0.png").rename(tmp_path / "away")
    with pytest.warns(FstoreWarning, match="0.png"):
        assert not any(feature.new for feature in embed(store).features)
    assert store.dataset().version == 1
    with pytest.raises(FstoreError, match="leave out force=True"):
        embed(store, force=True)
    Image.new("RGB", (40, 30), "red").save(tmp_path / "1.png")
    assert embed(store).computed == 1
    store.gc()
    after = tables.vectors(store, "vit:claim_image")
    assert {row for row in before if (after[row] != before[row]).any()} == {"r1", "r5"}


@may_warn("image files are missing")
def test_rows_without_vectors_wait_for_their_file(store, tmp_path):
    (tmp_path / "0.png").rename(tmp_path / "away")
    assert embed(store).skipped == 2
    skipped = store.read("vit:claim_image", "test").version.skipped()
    assert set(skipped) == {"r0", "r4"} and "0.png" in skipped["r0"]
    assert not any(feature.new for feature in embed(store).features)
    (tmp_path / "away").rename(tmp_path / "0.png")
    result = embed(store)
    assert (result.computed, result.skipped) == (1, 0)


@may_warn("image files are missing")
def test_nothing_is_published_when_every_file_is_away(store, tmp_path):
    for path in tmp_path.glob("*.png"):
        path.unlink()
    with pytest.raises(FstoreError, match="If the folder moved"):
        embed(store)
    assert not store.features()


@may_warn("image files are missing")
@may_warn("The recipe of vit")
@pytest.mark.parametrize("change", [{"views": "cls"}, {"precision": "bf16"}])
def test_a_new_view_or_recipe_never_drops_the_rows_of_a_missing_file(store, tmp_path, change):
    embed(store)
    before = store.read("vit:claim_image")
    (tmp_path / "0.png").rename(tmp_path / "away")
    with pytest.raises(FstoreError, match=r"would lose their vectors.*0\.png"):
        embed(store, **change)
    store.gc()
    assert store.read("vit:claim_image").vectors.tolist() == before.vectors.tolist()


@may_warn("image files are missing")
def test_stored_tokens_outlast_a_missing_file(store, tmp_path):
    embed(store, views="tokens")
    (tmp_path / "0.png").rename(tmp_path / "away")
    Image.new("RGB", (40, 30), "red").save(tmp_path / "1.png")
    result = embed(store, views="tokens")
    assert (result.computed, result.skipped) == (1, 0)
