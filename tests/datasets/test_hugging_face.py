"""Data as Hugging Face's libraries keep it, and Python objects that Arrow refuses."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from featurestore.datasets import open_image, read_dataset
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import column, picture, read, rows_of, write

IMAGES = [Image.open(io.BytesIO(picture(seed))).copy() for seed in range(3)]


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def splits(datasets):
    features = datasets.Features(
        text=datasets.Value("string"),
        image=datasets.Image(),
        label=datasets.ClassLabel(names=["no", "yes"]),
        moods=datasets.List(datasets.ClassLabel(names=["joy", "awe"])),
    )
    columns = {"text": list("abc"), "image": IMAGES, "label": [1, 0, -1], "moods": [[0, 1], [], [1]]}
    every = datasets.Dataset.from_dict(columns, features)
    return datasets.DatasetDict(train=every.select([1, 0]), validation=every.select([2]))


def pixels(dataset, split):
    cells = dataset.cells(split, range(dataset.size(split)), ["image"])
    return [np.asarray(open_image(row["image"])).tolist() for row in cells]


@pytest.mark.slow
def test_a_dataset_dict_and_its_saved_folder_give_names_pictures_and_splits(splits):
    splits.save_to_disk("saved")
    found = read_dataset("data", splits, text="text")
    assert [(row["split"], row["text"], row["label"]) for row in rows_of(found)] == [
        ("train", "b", "no"),
        ("train", "a", "yes"),
        ("val", "c", ""),
    ]
    assert pixels(found, "train") == [np.asarray(IMAGES[index]).tolist() for index in (1, 0)]
    assert column(found.with_target("moods"), "label") == [[], ["awe", "joy"], ["awe"]]
    assert read_dataset("data", "saved", text="text").digest == found.digest
    one = read_dataset("data", {"train": splits["train"].with_format("numpy")}, text="text")
    for same in ({"train": "saved"}, {"train": "saved/train"}, {"train": splits}):
        assert read_dataset("data", same, text="text").digest == one.digest
    next(Path("saved/train").glob("*.arrow")).write_bytes(b"half")
    with pytest.raises(InputError, match="not as `save_to_disk` wrote it"):
        read_dataset("data", "saved")


@pytest.mark.slow
def test_a_hub_id_is_loaded_by_datasets_and_a_mistyped_path_is_not(datasets, splits, monkeypatch):
    asked = []

    def load_dataset(path, name, revision):
        asked.append((path, name, revision))
        if path == "org/gone":
            raise FileNotFoundError("Dataset 'org/gone' doesn't exist on the Hub.")
        return splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_dataset("data", "org/name", text="text").splits == ("train", "val")
    assert read_dataset("data", {"dev": "hf://datasets/name@v1.0:en"}, text="text").splits == ("val",)
    with pytest.raises(InputError, match="can't be loaded from the Hugging Face hub: Dataset 'org/gone'"):
        read_dataset("data", "org/gone")
    write("here/a.csv", "text\na\n")
    for typo in ("here/nothing", "org/a.csv", "photos", "a/b/c"):
        with pytest.raises(InputError, match="no file or folder"):
            read_dataset("data", typo)
    assert asked == [("org/name", None, None), ("name", "en", "v1.0"), ("org/gone", None, None)]


def test_a_hub_id_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"fstore\[datasets\]"):
        read_dataset("data", "org/name")


def test_an_image_folder_takes_its_labels_and_texts_from_metadata():
    for seed, path in enumerate(["train/images/0.png", "train/images/1.png", "test/0.png", "test/spare.png"]):
        write(f"photos/data/{path}", picture(seed))
    write(
        "photos/data/train/metadata.csv", "file_name,label,caption\nimages/0.png,cat,a cat\n./images/1.png,dog,a dog\n"
    )
    write("photos/data/test/metadata.jsonl", json.dumps({"file_name": "0.png", "label": "dog", "caption": "more"}))
    with pytest.warns(FstoreWarning, match="1 images that no metadata file names"):
        dataset = read_dataset("data", "photos")
    assert [(row["split"], row["id"], row["label"], row["caption"]) for row in rows_of(dataset)] == [
        ("test", "0.png", "dog", "more"),
        ("train", "images/0.png", "cat", "a cat"),
        ("train", "images/1.png", "dog", "a dog"),
    ]
    assert pixels(dataset, "test") == [np.asarray(IMAGES[2]).tolist()]


def test_class_folders_still_label_the_images_where_metadata_has_no_label():
    write("photos/cat/0.png", picture(0))
    write("photos/dog/0.png", picture(1))
    write("photos/metadata.csv", "file_name,caption\ncat/0.png,one\ncat/0.png,two\ndog/0.png,three\n")
    assert column(read_dataset("data", "photos"), "label") == ["cat", "cat", "dog"]


def test_metadata_that_names_no_files_is_refused_where_the_folders_name_no_classes():
    write("photos/images/0.png", picture(0))
    write("photos/metadata.csv", "picture,label\nimages/0.png,cat\n")
    with pytest.raises(InputError, match=r"metadata\.csv has no column 'file_name'"):
        read_dataset("data", "photos")


@pytest.mark.parametrize("make", [list, iter, pd.DataFrame, lambda rows: pd.DataFrame(rows).set_index("id")])
def test_rows_with_a_number_among_their_texts_equal_their_file(make):
    rows = [{"id": 1, "text": "a", "label": "x"}, {"id": 2, "text": 1984, "label": 7}, {"id": 3, "text": 0.5}]
    assert read_dataset("data", make(rows)).digest == read("id,text,label\n1,a,x\n2,1984,7\n3,0.5,\n").digest


@pytest.mark.parametrize("make", [dict, pd.DataFrame])
def test_pil_images_are_stored_without_loss_also_beside_paths(make):
    cells = [IMAGES[0], IMAGES[1].convert("CMYK"), write("a.png", picture(2))]
    dataset = read_dataset("data", {"train": make({"image": cells, "label": [("a", "b"), {"a"}, np.array(["b"])]})})
    assert pixels(dataset, "train") == [np.asarray(image).tolist() for image in IMAGES]
    assert column(dataset, "label") == [["a", "b"], ["a"], ["b"]]


@pytest.mark.parametrize(
    ("cell", "cause"), [(object(), "its type is object"), (np.zeros((2, 2, 3)), "make it a PIL image")]
)
def test_an_object_that_is_no_cell_is_refused(cell, cause):
    with pytest.raises(InputError, match=f"Row 2 of the column 'text'.*{cause}"):
        read_dataset("data", {"text": ["a", cell]})
