import pytest

from featurestore.util.arrays import matrices as arrays
from tests.probes.stores import Lab


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def little_memory(monkeypatch):
    """Call it, and every matrix spills to a file and is worked on a few rows at a time."""

    def shrink():
        monkeypatch.setattr(arrays, "memory_budget", lambda: 0)
        monkeypatch.setattr(arrays, "BLOCK_BYTES", 2**12)

    return shrink
