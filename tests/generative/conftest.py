import pytest

from tests.engine import tables

LABELS = ("Supports", "Refutes", "NEI")


@pytest.fixture
def rows(tmp_path):
    rows = tables.claims(tmp_path, 15)
    for number, row in enumerate(rows):
        row.update(split=("test", "val", "train")[number // 5], label=LABELS[number % 3])
    rows[1]["evidence"] = "the old city"
    rows[3].update(claim=rows[0]["claim"], evidence_image=rows[0]["evidence_image"])
    return rows


@pytest.fixture
def store(tmp_path, rows):
    return tables.add(tmp_path, rows)


@pytest.fixture
def prompt(tmp_path):
    (tmp_path / "prompt.txt").write_text("{claim} near {evidence} true\n")
    return tmp_path / "prompt.txt"
