"""Image cells that are no paths on this machine."""

from pathlib import Path

import pytest

from featurestore.datasets import read_dataset
from featurestore.errors import FstoreWarning, InputError
from tests.datasets.files import column, picture, read, write


def pictures(*paths):
    return [str(write(path, picture(seed)).resolve()) for seed, path in enumerate(paths)]


@pytest.mark.parametrize("name", ["id", "image", "image_id", "image_name", "id_code"])
@pytest.mark.parametrize("ids", [("007", "8"), ("ISIC_01", "a1.b2")])
def test_ids_with_no_ending_are_found_in_the_image_folder(name, ids):
    paths = pictures(f"all/train/{ids[0]}.jpg", f"all/test/{ids[1]}.PNG")
    table = f"{name},label\n{ids[0]},x\n{ids[1]},y\n"
    dataset = read(table, image_folder="all")
    [image] = dataset.image_columns
    assert (column(dataset, image), list(dataset.inputs)) == (paths, [image])
    assert read(table, image_folder="all", previous=dataset).digest == dataset.digest


def test_a_named_column_of_ids_needs_no_image_folder_beside_its_images():
    paths = pictures("a.png", "b.jpg")
    assert column(read("key\na\nb\n", image="key"), "key") == paths


@pytest.mark.parametrize("table", ["id,label\n1,x\n", "image,label\nISIC_01,x\n", "image\n/data/1.png\n"])
def test_without_the_image_folder_the_error_asks_for_it(table):
    with pytest.raises(InputError, match="image_folder=DIR"):
        read(table)


@pytest.mark.parametrize(
    "start", ["/data/upload/", "C:\\Users\\me\\upload\\", "../input/upload/", "file:///srv/upload/"]
)
@pytest.mark.parametrize("folder", ["media", "media/upload"])
def test_paths_from_another_machine_are_found_by_their_ends(start, folder):
    paths = pictures("media/upload/cat/1.png", "media/upload/dog/1.png")
    assert column(read(f"image\n{start}cat/1.png\n{start}dog/1.png\n", image_folder=folder), "image") == paths


@pytest.mark.parametrize(
    ("files", "cells"),
    [
        (["1.png"], ["/data/cat/1.png", "/data/dog/1.png"]),
        (["1.png", "1.jpg"], ["./1"]),
        (["cat/1.png", "dog/1.png"], ["/1.png"]),
    ],
)
def test_an_image_is_never_guessed(files, cells):
    pictures("media/sure.png", *(f"media/{name}" for name in files))
    with pytest.warns(FstoreWarning) as caught:
        dataset = read_dataset("data", {"train": {"image": ["/data/sure.png", *cells]}}, image_folder="media")
    assert "can't be told apart" in str(caught[0].message)
    assert dataset.usable("image", "train") == 1


def test_a_missing_file_does_not_borrow_a_namesake():
    pictures("media/cat/1.png", "media/2.png", "media/dog/3.png")
    cells = ["cat/1.png", "cat/2.png", "/data/cat/3.png"]
    with pytest.warns(FstoreWarning, match="2 of the images in 'image' are missing"):
        dataset = read_dataset("data", {"train": {"image": cells}}, image_folder=Path("media"))
    assert dataset.usable("image", "train") == 1
