"""Tables, vectors and ids that are Python objects rather than files."""

import inspect

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import featurestore
from featurestore.cli.dataset import add
from featurestore.errors import InputError
from tests.datasets.files import as_csv, picture, write
from tests.expected import may_warn
from tests.store.fakes import make_rows

ROWS = make_rows()
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return featurestore.open("store")


@pytest.mark.parametrize("make", [dict, pa.table, lambda columns: pytest.importorskip("pandas").DataFrame(columns)])
def test_a_table_in_memory_equals_its_file(store, make):
    from_file = store.add_dataset("file", write("a.csv", as_csv(ROWS))).dataset
    assert store.add_dataset("memory", make(COLUMNS)).dataset.digest == from_file.digest


def test_tables_by_split_and_their_images(store):
    write("pictures/a.png", picture(0))
    here = store.add_dataset("a", {"train": pa.table({"image": ["pictures/a.png"]})}).dataset
    there = store.add_dataset("b", {"train": {"image": ["a.png"]}}, image_folder="pictures").dataset
    assert here.digest == there.digest and here.usable("image", "train") == 1
    with pytest.raises(InputError, match="differ in length"):
        store.add_dataset("c", {"text": ["a", "b"], "label": ["x"]})


def test_arrays_and_lists_of_splits(store):
    store.add_dataset("news", COLUMNS)
    vectors = np.random.default_rng(0).random((len(ROWS), 4), np.float32)
    store.import_vectors("a:claim", vectors, table_order=True)
    store.import_vectors("b:claim", vectors[::-1], ids=COLUMNS["id"][::-1])
    for feature in ("a:claim", "b:claim"):
        read = store.read(feature, ["dev", "train"])
        assert_array_equal(read.vectors, vectors[np.array(COLUMNS["split"]) != "test"])
        assert read.splits.tolist() == [split for split in COLUMNS["split"] if split != "test"]
    with pytest.raises(InputError, match="rows, width"):
        store.import_vectors("c:claim", vectors[0], table_order=True)


@may_warn("Read the label")
def test_whole_numbers_are_one_class_however_written(store):
    store.add_dataset("n", write("a.csv", "id,label,text\n1,1,a\n2,10,b\n3,1.5,c\n"), task="classes")
    more = write("b.csv", "id,label,text\n1.0,1.0,d\n5,,e\n6,10.0,f\n7,2.0,g\n")
    dataset = store.add_dataset("n", more, append=True).dataset
    assert dataset.classes == ("1", "1.5", "10", "2.0")
    assert {"1", "1.0"} <= set(dataset.table.strings("id"))


def test_a_slip_in_a_keyword_or_a_choice_is_named(store):
    with pytest.raises(InputError, match=r"no keyword 'lable'\. Did you mean 'label'"):
        store.add_dataset("news", {"text": ["a claim"]}, lable="label")
    with pytest.raises(InputError, match="Did you mean 'merge'"):
        store.add_dataset("news", {"text": ["a claim"]}, label_case="merged")


def test_add_dataset_has_a_keyword_for_each_flag():
    flags = {option.name for option in add.params} - {"store", "as_json"}
    assert flags == inspect.signature(featurestore.Store.add_dataset).parameters.keys() - {"self"}
