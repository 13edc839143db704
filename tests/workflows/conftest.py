import pytest

from tests.engine import tables
from tests.engine.tiny import checkpoint


@pytest.fixture
def rows(tmp_path):
    rows = tables.claims(tmp_path, 24)
    for number, row in enumerate(rows):
        row.update(split=("train", "val", "test")[max(0, number // 6 - 1)], evidence=f"the river {number}")
    return rows


@pytest.fixture
def store(tmp_path, rows):
    return tables.add(tmp_path, rows)


@pytest.fixture
def tiny_presets(tmp_path, monkeypatch):
    """The small trio's names, standing for tiny random models."""
    stand_ins = {"smolvlm": "idefics3", "smollm2": "llama", "siglip-base": "tiny-siglip"}
    lines = [f"[{name}]\nsource = '{checkpoint(tiny)}'\nprecision = 'fp32'\n" for name, tiny in stand_ins.items()]
    (tmp_path / "presets.toml").write_text("".join(lines))
    monkeypatch.setenv("FSTORE_PRESETS", str(tmp_path / "presets.toml"))


@pytest.fixture
def computed(monkeypatch):
    """The number of rows in each job that reaches a model."""
    from featurestore.engine.encoder import Encoder

    jobs, embed = [], Encoder.embed

    def counting(self, windows, views, rows):
        jobs.append(rows)
        return embed(self, windows, views, rows)

    monkeypatch.setattr(Encoder, "embed", counting)
    return jobs
