import pytest

from tests.engine import tables


@pytest.fixture
def rows(tmp_path):
    rows = tables.claims(tmp_path, count=5)
    rows[1]["evidence"] += " " + rows[1]["evidence"]  # past every tiny model's limit
    return rows


@pytest.fixture
def store(tmp_path, rows):
    return tables.add(tmp_path, rows)
