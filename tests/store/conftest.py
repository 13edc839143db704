import itertools

import pytest

import featurestore
from featurestore.store.io import arrays, blocks, heartbeat
from featurestore.util import s3
from tests.s3_server import s3_server, s3_url  # noqa: F401
from tests.store.fakes import WIDTH, add_rows, embed, make_rows


@pytest.fixture(params=["folder", "s3"])
def new_store(request, tmp_path, monkeypatch):
    """Makes empty stores. Every test that uses it runs on a folder and on S3."""
    monkeypatch.setattr(s3, "RETRIES", 2)
    root = request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path / "stores"
    numbers = itertools.count()
    return lambda: featurestore.open(f"{root}/{next(numbers)}")


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def add(store, tmp_path):
    return lambda rows, **options: add_rows(store, rows, tmp_path, **options)


@pytest.fixture
def rows(store, add):
    """The rows of the dataset `news`, which the store holds with the feature fake:claim."""
    made = make_rows(12, ("train", "test", "train"))
    add(made)
    embed(store)
    return made


@pytest.fixture
def small_chunks(monkeypatch):
    """Four rows to a chunk and six to a block, so that small tables cross every boundary."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 4 * 4 * WIDTH)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 6 * 4 * WIDTH)


@pytest.fixture
def long_ago(monkeypatch):
    """Every heartbeat has expired."""
    monkeypatch.setattr(heartbeat, "EXPIRY_SECONDS", -5)


@pytest.fixture
def fstore(cli, store):
    return lambda *words, **options: cli(*words, "--store", store.location, **options)
