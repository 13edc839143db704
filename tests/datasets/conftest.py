import pytest


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Each test writes its files to the current folder, and has a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSTORE_CACHE", str(tmp_path / "cache"))
