import pytest

from tests.engine import tables


@pytest.fixture
def rows(tmp_path):
    return tables.claims(tmp_path)


@pytest.fixture
def store(tmp_path, rows):
    return tables.add(tmp_path, rows)


@pytest.fixture
def batches(monkeypatch, unchecked):
    """Every pack that reaches a packed model."""
    from featurestore.engine.torch.runners import PackedRunner

    seen = []
    launch = PackedRunner.launch
    monkeypatch.setattr(
        PackedRunner, "launch", lambda self, batch, views: seen.append(batch[0]) or launch(self, batch, views)
    )
    return seen
