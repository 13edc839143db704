import csv
from collections import Counter, defaultdict

import pytest

import featurestore


@pytest.mark.parametrize("seed", range(3))
def test_neither_cell_tells_the_label_or_crosses_splits(tmp_path, seed):
    with featurestore.write_shapes(tmp_path, seed).open() as file:
        rows = list(csv.DictReader(file))
    for cell in (lambda row: row["claim"], lambda row: (tmp_path / row["claim_image"]).read_bytes()):
        seen = defaultdict(Counter)
        for row in rows:
            seen[cell(row)][row["split"], row["label"]] += 1
        for counts in seen.values():
            assert len({split for split, _ in counts}) == 1
            assert len(counts) == 2
            assert len(set(counts.values())) == 1


def test_demo_keeps_to_its_own_store_and_reruns_without_work(cli, store, tiny_presets, computed, monkeypatch):
    monkeypatch.setenv("FSTORE_STORE", store.location)
    first = cli("demo", "--json")
    assert store.datasets() == ["claims"]
    assert {run["accuracy"] for run in first["runs"] if "+" not in run["setup"] and "mm_" not in run["setup"]} == {0.5}
    computed.clear()
    assert "extrinsic fusion" in cli("demo")
    assert not computed
    assert len(featurestore.list_runs(first["store"])) == 4
    assert "your own datasets" in cli("demo", "--store", store.location, fails=True)


@pytest.mark.weights
def test_fusion_beats_each_cell_alone(tmp_path):
    runs = featurestore.demo(tmp_path).runs
    assert max(runs[seen].macro_f1 for seen in ("text alone", "image alone")) <= 0.5
    assert min(runs[seen].macro_f1 for seen in ("intrinsic fusion", "extrinsic fusion")) > 0.8
