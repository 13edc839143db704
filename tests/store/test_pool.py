import io
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from featurestore.errors import ModelError, StorageError
from featurestore.store.features import parts
from featurestore.store.io import blocks
from tests.expected import may_warn
from tests.store.fakes import WIDTH, claims_of, embed, make_rows, vectors
from tests.store.files import failing, flip, snapshot

DIGESTS = np.array([b"one", b"two\0\0"], "S16")


def stop(texts):
    raise KeyboardInterrupt


def test_only_new_content_is_computed(store, add, small_chunks):
    rows = make_rows(20, ("train", "test"))
    rows[5]["claim"] = rows[0]["claim"]
    add(rows)
    assert sorted(embed(store)) == sorted(set(claims_of(rows)))
    before = snapshot(store)
    assert embed(store) == []
    assert snapshot(store) == before

    rows[0]["label"] = "changed"
    add(rows)
    assert embed(store) == []
    assert (store.read("fake:claim", "train").labels[0], store.read("fake:claim", "train").version.number) == (
        "changed",
        1,
    )
    rows = [*rows[:0:-1], {**rows[0], "claim": "new"}]
    add(rows)
    assert embed(store) == ["new"]
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows)))
    assert not store.storage.walk("_fstore/parts")


@may_warn("other has no train split")
def test_reuse_crosses_datasets_and_names_but_not_recipes_or_views(store, rows, add):
    add([{**row, "id": f"x{row['id']}", "split": "val"} for row in rows], name="other")
    assert embed(store, "alias", dataset="other") == []
    assert len(embed(store, "alias", recipe="b", dataset="other")) == 12
    assert len(embed(store, "alias", views=("mean", "cls"), dataset="other")) == 12
    assert_array_equal(store.read("alias:claim:cls", dataset="other").vectors, vectors(claims_of(rows), view="cls"))


def test_force_ignores_what_is_stored_and_its_vectors_win(store, rows):
    assert len(embed(store, force=True, width=4)) == 12
    embed(store, "alias", width=4)
    assert_array_equal(store.read("alias:claim").vectors, vectors(claims_of(rows), width=4))


def test_skipped_and_truncated_rows_are_remembered(store, add):
    rows = make_rows(6, ("train", "train", "test"))
    rows[0]["claim"] = "broken"
    rows[1]["claim"] = ""
    rows[3]["claim"] = "long"
    rows[2]["claim"] = "broken too"
    rows[5]["claim"] = "broken too"
    add(rows)
    embed(store)
    assert embed(store, "alias") == []
    train = store.read("alias:claim", "train")
    test = store.read("alias:claim", "test")
    assert (train.ids.tolist(), train.labels.tolist()) == (["r3", "r4"], [rows[3]["label"], rows[4]["label"]])
    assert train.version.skipped() == {"r0": "it is broken", "r1": "claim is empty"}
    assert train.version.cut().tolist() == ["r3"]
    assert (len(test), test.version.n_skipped) == (0, 2)


@may_warn("is damaged or missing")
def test_an_interrupted_run_resumes_and_a_damaged_part_is_recomputed(store, add):
    add(rows := make_rows(40, ["train"]))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            embed(store, on_batch=stop)
    flip(store, next(entry.path for entry in store.storage.walk("_fstore/parts") if entry.path.endswith(".f32")))
    assert len(embed(store)) == 8 + 16
    assert_array_equal(store.read("fake:claim").vectors, vectors(claims_of(rows)))


def test_parts_are_written_while_the_model_is_busy(store, monkeypatch):
    monkeypatch.setattr(parts, "FLUSH_SECONDS", 0.01)
    reusable = store.reusable("f")
    with reusable.writer() as writer:
        writer.add(DIGESTS[:1], {"mean": np.ones((1, 3))}, [False])
        assert any(threading.Event().wait(0.01) or not reusable.missing(DIGESTS, ["mean"])[0] for _ in range(3000))
        writer.skip(DIGESTS[1], "unreadable")
    assert reusable.missing(DIGESTS, ["mean", "cls"]).tolist() == [True, False]


def test_a_failed_write_is_raised_and_its_rows_are_kept_for_the_next(store):
    reusable = store.reusable("f")
    with reusable.writer() as writer, failing(store, 0, "full"):
        writer.add(DIGESTS[:1], {"mean": np.ones((1, 3))}, [False])
        with pytest.raises(StorageError):
            writer.flush()
        with pytest.raises(StorageError):
            writer.add(DIGESTS[1:], {"mean": np.ones((1, 3))}, [False])
    assert not reusable.missing(DIGESTS, ["mean"]).any()


def test_nan_is_never_stored(store):
    with pytest.raises(ModelError), store.reusable("f").writer() as writer:
        writer.add(DIGESTS, {"mean": np.array([[1.0], [np.nan]])}, [False, False])
    assert store.reusable("f").missing(DIGESTS, ["mean"]).all()


def test_release_keeps_the_parts_of_a_forced_run(store, rows):
    digests = store.dataset().contents("claim", "train").digests
    forced = store.reusable("recipe-a", fresh=True)
    threading.Event().wait(0.02)  # file times tick more slowly than this test runs
    with forced.writer() as writer:
        writer.add(digests, {"mean": np.ones((len(digests), WIDTH))}, np.zeros(len(digests)))
    store.reusable("recipe-a").release()
    assert not forced.missing(digests, ["mean"]).any()


def test_model_settings(store, rows):
    assert store.model_settings("news", "other") is None
    store.save_model_settings("elsewhere", "other", {"views": ("mean",)})
    before = snapshot(store)
    store.save_model_settings("elsewhere", "other", {"views": ("mean",)})
    assert snapshot(store) == before
    assert store.model_settings("news", "other") == {"views": ["mean"]}
    store.save_model_settings("news", "fake", {"weights": "z"})
    assert store.model_settings("news", "fake") == {"weights": "z"}
    flip(store, "_fstore/models/fake/news.json")
    assert store.model_settings("news", "fake") == {"weights": "a"}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 40).flatmap(lambda count: st.permutations(range(count))), st.integers(1, 9))
def test_reorder_puts_every_row_in_its_place(small_chunks, order, size):
    expected = np.arange(len(order) * WIDTH, dtype=np.float32).reshape(-1, WIDTH)
    pieces = [(places, expected[places]) for places in np.split(np.array(order, int), range(size, len(order), size))]
    ordered = list(blocks.reorder(pieces, len(order), WIDTH, io.BytesIO))
    assert all(len(block) <= 6 for block in ordered)
    assert_array_equal(np.concatenate([expected[:0], *ordered]), expected)
