import pytest

from tests.engine import tables


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """An export that one test leaves could be chosen in place of torch in another."""
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("featurestore.engine.trials.SHORTEST_TIMING", 0)


@pytest.fixture
def rows(tmp_path):
    return tables.claims(tmp_path)


@pytest.fixture
def store(tmp_path, rows):
    return tables.add(tmp_path, rows)
