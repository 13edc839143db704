import pytest

from featurestore.datasets import image_ref, open_image
from featurestore.datasets.images import s3 as s3_images
from featurestore.errors import StaleError, StorageError
from featurestore.util import s3
from tests.datasets.files import picture, read, write
from tests.expected import may_warn
from tests.s3_server import s3_server, s3_url  # noqa: F401


@pytest.fixture
def folder(s3_url):  # noqa: F811
    for seed in range(3):
        put(f"{s3_url}/photo {seed}.png", picture(seed))
    return s3_url


def put(url, data):
    bucket, key = s3.client_for(url)
    bucket.put(key, data)


def dataset_of(folder):
    return read([{"id": n, "split": "train", "image": f"{folder}/photo {n}.png"} for n in range(4)])


@may_warn("of the images in")
def test_an_object_equals_the_same_file_on_disk(folder):
    dataset = dataset_of(folder)
    local = image_ref(write("a.png", picture(1)))
    ((ref,),) = dataset.shown("image", "train", [1])
    assert ref == local == image_ref(f"{folder}/photo 1.png")
    assert open_image(ref).tobytes() == open_image(local).tobytes()
    assert dataset.contents("image", "train").skipped == {"3": f"image is missing: {folder}/photo 3.png"}


@may_warn("of the images in")
def test_a_rerun_downloads_only_objects_with_a_new_etag(folder, monkeypatch):
    dataset = dataset_of(folder)
    downloads = []
    download = s3_images._digest
    monkeypatch.setattr(s3_images, "_digest", lambda bucket, key: downloads.append(key) or download(bucket, key))
    assert dataset.with_fresh_images() is dataset and dataset_of(folder).digest == dataset.digest
    assert downloads == []
    put(f"{folder}/photo 2.png", picture(9))
    fresh = dataset.with_fresh_images()
    assert [key.rpartition("/")[2] for key in downloads] == ["photo 2.png"]
    assert fresh.shown("image", "train", [2]) == [(image_ref(write("a.png", picture(9))),)]
    with pytest.raises(StaleError):
        open_image(dataset.shown("image", "train", [2])[0][0])


def test_refused_credentials_are_an_error_and_not_missing_images(folder, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-wrong-secret")
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as caught:
        dataset_of(folder)
    assert "dummy" not in str(caught.value)
