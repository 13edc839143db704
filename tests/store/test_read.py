import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import featurestore
from featurestore.errors import FstoreWarning, InputError, NotFoundError, StaleError
from featurestore.store import parse_feature
from featurestore.util import s3
from tests.store.fakes import claims_of, embed, make_rows, vectors


def plain_zarr(store, path):
    if not store.location.startswith("s3://"):
        return zarr.open(f"{store.location}/{path}", mode="r")
    client, prefix = s3.client_for(store.location)
    return zarr.open(zarr.storage.ObjectStore(client, read_only=True), path=f"{prefix}/{path}", mode="r")


def test_a_read_gives_the_tables_rows_in_order(store, rows):
    train = store.read("fake:claim", split="Training")
    expected = [row for row in rows if row["split"] == "train"]
    assert train.ids.tolist() == [row["id"] for row in expected]
    assert train.labels.tolist() == [row["label"] for row in expected]
    assert (train.ids.dtype.kind, train.labels.dtype.kind, train.vectors.dtype) == ("U", "U", np.float32)
    assert_array_equal(train.vectors, vectors(claims_of(expected)))
    train.ids[0] = "x"
    everything = store.read("fake:claim")
    assert everything.ids.tolist() == [row["id"] for row in rows]
    assert everything.splits.tolist() == [row["split"] for row in rows]
    assert_array_equal(everything.vectors, vectors(claims_of(rows)))


@pytest.mark.filterwarnings("error::zarr.errors.UnstableSpecificationWarning")
def test_plain_zarr_opens_what_read_gives(store, add, small_chunks):
    add([{**row, "id": f"é{row['id']}"} for row in make_rows(11, ["train"])])
    embed(store, views=("mean", "cls"))
    for view in ("mean", "cls"):
        assert_array_equal(
            plain_zarr(store, f"news/fake/claim/train/v1/{view}"), store.read(f"fake:claim:{view}").vectors
        )
    assert plain_zarr(store, "news")["fake/claim/train/v1/ids"][:].tolist() == store.read("fake:claim").ids.tolist()
    store.storage.delete(["news/fake/claim/train/v1/mean/c.0.0"])
    assert np.isnan(plain_zarr(store, "news/fake/claim/train/v1/mean")[0]).all()


def test_ids_and_batches_in_any_order(store, add, small_chunks):
    add(rows := make_rows(37))
    embed(store)
    chance = np.random.default_rng(0)
    for order in (np.arange(37), chance.permutation(37), chance.integers(37, size=50), np.arange(0)):
        ids = [rows[n]["id"] for n in order]
        expected = vectors(rows[n]["claim"] for n in order)
        read = store.read("fake:claim", ids=ids)
        assert read.ids.tolist() == ids
        assert_array_equal(read.vectors, expected)
        batches = list(store.batches("fake:claim", ids=ids, rows=5))
        assert [batch.ids.tolist() for batch in batches] == [ids[n : n + 5] for n in range(0, len(ids), 5)]
        assert_array_equal(np.concatenate([expected[:0], *(batch.vectors for batch in batches)]), expected)


def test_ids_that_are_absent_or_ambiguous(store, add):
    rows = make_rows(6, ("train", "test"))
    rows[1]["id"] = "r0"
    rows[2]["claim"] = " "
    add(rows)
    embed(store)
    with pytest.raises(NotFoundError, match=r"'r2'.*claim is empty"):
        store.read("fake:claim", "train", ids=["r2"])
    with pytest.raises(InputError, match="Name the split"):
        store.read("fake:claim", ids=["r0"])
    assert_array_equal(store.read("fake:claim", "test", ids=["r0"]).vectors, vectors([rows[1]["claim"]]))


def test_a_changed_table_is_stale_unless_the_read_is_pinned(store, rows, add):
    edited = [{**rows[0], "claim": "something else"}, *rows[1:]]
    add(edited)
    with pytest.raises(StaleError, match="fstore materialize --model fake --input claim"):
        store.read("fake:claim", "train")
    assert store.features()[0].stale
    assert len(store.read("fake:claim", "test")) == 4
    assert_array_equal(store.read("fake:claim@v1", "train").vectors, vectors(claims_of(rows, "train")))
    embed(store)
    assert store.read("fake:claim", "train").version.number == 2
    add(rows)
    assert store.read("fake:claim", "train").version.number == 1


def test_splits_from_different_recipes_are_refused(store, rows):
    embed(store, recipe="b", splits=["train"])
    for split in ("train", "test"):
        with pytest.raises(StaleError, match="different recipes"):
            store.read("fake:claim", split)
    embed(store, recipe="b")
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows), "b"))


def test_a_superseded_recipe_does_not_come_back_with_its_rows(store, rows, add):
    add([row for row in rows[:6] if row["split"] == "train"])
    embed(store, recipe="b")
    add(rows)
    for split in ("train", "test"):
        with pytest.raises(StaleError, match="fstore materialize"):
            store.read("fake:claim", split)
    assert embed(store, recipe="a") == []
    assert_array_equal(store.read("fake:claim", "train").vectors, vectors(claims_of(rows, "train")))


def test_rows_that_a_read_leaves_out_are_a_warning(store, add):
    add(make_rows())
    embed(store, splits=["train"])
    with pytest.warns(FstoreWarning, match="not stored for val, test"):
        store.read("fake:claim")


def test_all_splits_share_one_default_view(store, rows):
    embed(store, views=("cls", "mean"), splits=["train"])
    assert [store.read("fake:claim", split).view for split in ("train", "test")] == ["mean", "mean"]


def test_an_open_store_sees_what_another_publishes(store, rows):
    assert store.read("fake:claim", "test").version.number == 1
    embed(pickle.loads(pickle.dumps(store)), recipe="b")
    assert store.read("fake:claim", "test").version.number == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_read(store, rows):
    selection = store.resolve("fake:claim", "train")

    def work():
        assert_array_equal(selection.take([1, 0]), vectors(claims_of(rows, "train"))[[1, 0]])
        for opened in (store, featurestore.open(store.location)):
            assert_array_equal(opened.read("fake:claim").vectors, vectors(claims_of(rows)))

    workers = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(30)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0, 0]
    work()


@pytest.mark.slow
def test_reading_imports_no_heavy_library(store, rows):
    script = f"""
import sys, featurestore.cli
featurestore.cli.main(["ls", "--store", {store.location!r}], standalone_mode=False)
assert not {{"zarr", "pyarrow", "PIL"}} & set(sys.modules)
featurestore.open({store.location!r}).read("fake:claim")
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize("text", ["m", "m:", ":i", "m:i:v:w", "m:i@", "m:i@a@b", "../m:i", "m:i@../t", "m:zarr.json"])
def test_malformed_features_are_refused(text):
    with pytest.raises(InputError):
        parse_feature(text)


@pytest.mark.parametrize("text", ["m:i", "m:i:cls-l3", "m:i@v2", "m.1:i:mean@paper"])
def test_a_feature_prints_as_it_was_written(text):
    assert str(parse_feature(text)) == text
