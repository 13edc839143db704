import pytest

from tests.serving import shop


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a cache of its own, so that no other test is handed these exports."""
    folder = tmp_path_factory.mktemp("serving")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSTORE_CACHE", str(folder / "cache"))
        patch.setattr("featurestore.engine.onnx.exporter._release", lambda: None)
        patch.setattr("featurestore.engine.onnx.trials.SHORTEST_TIMING", 0)
        yield folder


@pytest.fixture(scope="module")
def rows(home):
    return shop.rows(home)


@pytest.fixture(scope="module")
def store(home, rows):
    return shop.stocked(home, rows)
