"""The folder that the manual's examples run in. There, the small presets stand for tiny models."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import featurestore
from tests.engine import tables
from tests.models.tiny import checkpoint

STAND_INS = ("minilm", "smollm2", "smolvlm", "siglip-base")


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    presets = "".join(f'["{name}"]\nsource = {json.dumps(str(checkpoint(name)))}\n' for name in STAND_INS)
    (folder / "stand-ins.toml").write_text(presets)
    rows = tables.claims(folder, count=90)
    random = np.random.default_rng(0)
    for number, row in enumerate(rows):
        row["split"] = ("train", "train", "train", "val", "test")[number % 5]
        row["label"] = ("supported", "refuted", "unproven")[number % 3]
        row["claim"] += f" {number}"
        for column in ("claim_image", "evidence_image"):
            row[column] = f"{column}-{number}.png"
            Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8)).save(folder / row[column])
    store = tables.add(folder, rows)
    with (folder / "new.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, [name for name in rows[0] if name not in ("label", "split")], extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows(rows[:6])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSTORE_PRESETS", str(folder / "stand-ins.toml"))
        featurestore.materialize(store, "minilm", inputs=["claim", "evidence"])
        featurestore.materialize(store, "siglip-base", inputs=["claim", "claim_image"])
    featurestore.logistic(store, "minilm:claim")
    return folder


@pytest.fixture
def folder(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("FSTORE_PRESETS", str(tmp_path / "stand-ins.toml"))
    monkeypatch.chdir(tmp_path)
    return tmp_path
