import pytest

from tests.engine.conftest import rows, store  # noqa: F401


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """An export that one test leaves could be chosen in place of torch in another."""
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("featurestore.engine.onnx.exporter._release", lambda: None)
    monkeypatch.setattr("featurestore.engine.onnx.trials.SHORTEST_TIMING", 0)
