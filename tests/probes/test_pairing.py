"""Which rows are resampled together, and which are paired."""

import numpy as np
import pytest

import featurestore
from tests.probes.stores import Lab, make_rows, make_vectors
from tests.store.fakes import add_rows, embed
from tests.store.fakes import make_rows as claims


def test_copies_of_a_row_do_not_narrow_an_interval(tmp_path):
    rows = make_rows(300)
    copies = [row | {"id": f"{row['id']}-{n}", "evidence": f"{row['id']} {n}"} for row in rows for n in range(6)]
    runs = []
    for name, table, times in (("once", rows, 1), ("copied", copies, 6)):
        lab = Lab(tmp_path / name, table)
        lab.put("good:claim", make_vectors(rows, signal=0.6).repeat(times, axis=0))
        lab.put("weak:evidence", make_vectors(rows, signal=0.1, seed=1).repeat(times, axis=0))
        runs.append(featurestore.knn(lab.store, "good:claim", "weak:evidence", k=1))
    once, copied = runs
    assert copied[0].setup == "good:claim" and copied[1].predictions.groups is None
    assert copied[0].interval == pytest.approx(once[0].interval, abs=0.02)
    assert np.ptp(copied[1].difference.interval) == pytest.approx(np.ptp(once[1].difference.interval), abs=0.03)


def test_a_report_across_a_label_edit_names_the_rows_left_out(tmp_path):
    lab = Lab(tmp_path)
    first = featurestore.knn(lab.store, "good:claim")
    lab.add([row | {"label": "yes"} if row["id"] in ("r4", "r9") else row for row in lab.rows])
    second = featurestore.logistic(lab.store, "good:claim")
    text = featurestore.report(lab.store, first, [second[0].id], out=tmp_path / "r.md").read_text()
    assert "leaves out the 2 relabelled of 30 test rows" in text


def test_unscored_views_are_named(tmp_path, caplog):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, claims(60), tmp_path)
    embed(store, views=("mean", "cls"))
    with caplog.at_level("INFO", "featurestore"):
        featurestore.knn(store)
    assert "fake:claim:cls" in caplog.text
