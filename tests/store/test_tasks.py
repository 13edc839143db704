"""What a store gives back for each task, and what older releases are told."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import featurestore
from featurestore.errors import FstoreError, InputError

LABELS = {
    "classes": ["a", "b", "", "a"],
    "regression": [0.5, 2.0, None, -1.0],
    "multilabel": [["b", "a"], [], None, ["b"]],
}


def stored(folder, task):
    store = featurestore.open(folder / "store")
    table = {"id": list("pqrs"), "split": ["train", "test"] * 2, "text": list("wxyz"), "label": LABELS[task]}
    store.add_dataset("data", table | {"year": [2020, 2021, None, 2023]})
    store.import_vectors("eye:text", np.eye(4, dtype=np.float32), ids=list("pqrs"))
    return store


def test_a_regression_reads_and_dumps_as_floats(tmp_path):
    store = stored(tmp_path, "regression")
    store.dump("eye:text", tmp_path / "out.npz")
    store.dump("eye:text", tmp_path / "out.parquet")
    for labels in (store.read("eye:text").labels, np.load(tmp_path / "out.npz")["labels"]):
        np.testing.assert_array_equal(labels, [0.5, 2, np.nan, -1])
    assert pq.read_table(tmp_path / "out.parquet")["labels"].to_pylist() == LABELS["regression"]


def test_sets_read_and_dump_as_lists_or_a_matrix(tmp_path):
    store = stored(tmp_path, "multilabel")
    store.dump("eye:text", tmp_path / "out.npz")
    store.dump("eye:text", tmp_path / "out.parquet")
    lists = [["a", "b"], [], None, ["b"]]
    assert (
        store.read("eye:text").labels.tolist() == pq.read_table(tmp_path / "out.parquet")["labels"].to_pylist() == lists
    )
    with np.load(tmp_path / "out.npz") as dumped:
        assert (dumped["classes"].tolist(), dumped["labels"].tolist()) == (
            ["a", "b"],
            [[1, 1], [0, 0], [-1, -1], [0, 1]],
        )


def test_a_read_brings_columns_and_becomes_a_data_frame(tmp_path, monkeypatch):
    store = stored(tmp_path, "classes")
    read = store.read("eye:text", ids=list("srq"), columns=["year", "text", "label"])
    frame = read.to_pandas()
    assert list(frame) == ["id", "split", "label", "year", "text", "vector"]
    assert (frame["year"].tolist(), frame["text"].tolist()) == (["2023", "", "2021"], list("zyx"))
    np.testing.assert_array_equal(np.stack(frame["vector"]), np.eye(4)[[3, 2, 1]])
    batches = store.batches("eye:text", rows=3, columns="text")
    assert [batch.columns["text"].tolist() for batch in batches] == [list("wxy"), ["z"]]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(FstoreError, match="pip install pandas"):
        read.to_pandas()


@pytest.mark.parametrize(("task", "format"), [("classes", 1), ("regression", 2), ("multilabel", 2)])
def test_only_a_table_that_format_1_would_misread_raises_the_format(tmp_path, task, format):
    stored(tmp_path, task)
    assert json.loads((tmp_path / "store/zarr.json").read_text())["attributes"]["fstore_format"] == format


def test_another_target_is_read_with_the_same_vectors_and_never_saved(tmp_path):
    store = stored(tmp_path, "classes")
    years = store.dataset().with_target("year", "regression")
    np.testing.assert_array_equal(store.read("eye:text", "test", years).labels, [2021, 2023])
    with pytest.raises(InputError, match="can't be saved"):
        store.save_dataset(years)
