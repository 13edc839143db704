"""Which rows are resampled together, and which are paired."""

import numpy as np
import pytest

import featurestore
from tests.probes.stores import Lab, make_rows, make_vectors
from tests.store.fakes import add_rows, embed
from tests.store.fakes import make_rows as claims


def once_and_copied(folder):
    """A lab of distinct rows, and one in which each claim stands six times, beside other evidence."""
    rows = make_rows(300)
    copies = [row | {"id": f"{row['id']}-{n}", "evidence": f"{row['id']} {n}"} for row in rows for n in range(6)]
    for name, table, times in (("once", rows, 1), ("copied", copies, 6)):
        lab = Lab(folder / name, table)
        lab.put("good:claim", make_vectors(rows, signal=0.6).repeat(times, axis=0))
        lab.put("weak:evidence", make_vectors(rows, signal=0.1, seed=1).repeat(times, axis=0))
        yield lab


def test_copies_of_a_row_do_not_narrow_an_interval(tmp_path):
    once, copied = (
        featurestore.knn(lab.store, "good:claim", "weak:evidence", k=1) for lab in once_and_copied(tmp_path)
    )
    assert copied[0].setup == "good:claim" and copied[1].predictions.groups is None
    assert copied[0].interval == pytest.approx(once[0].interval, abs=0.02)
    assert np.ptp(copied[1].difference.interval) == pytest.approx(np.ptp(once[1].difference.interval), abs=0.03)


def test_rows_that_share_one_cell_of_two_are_resampled_together(tmp_path):
    widths = []
    for lab in once_and_copied(tmp_path):
        lab.put("weak:evidence", make_vectors(lab.rows, signal=0, seed=1) / 100)
        widths.append(np.ptp(featurestore.knn(lab.store, "good:claim+weak:evidence", k=1)[0].interval))
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


@pytest.mark.parametrize(
    ("kind", "sets"),
    [
        pytest.param(lambda n: n // 12, 10, id="pairs of claims"),
        pytest.param(lambda n: n // 60, 20, id="two huge sets"),
        pytest.param(lambda n: n % 23, 20, id="across all claims"),
    ],
)
def test_evidence_links_twenty_claims_unless_it_would_chain_most_rows(tmp_path, kind, sets):
    rows = [
        row | {"split": split, "id": f"{split}{n}", "claim": f"{split} {n // 6}", "evidence": f"source {kind(n)}"}
        for split in ("train", "test")
        for n, row in enumerate(make_rows(120))
    ]
    [run] = featurestore.knn(Lab(tmp_path, rows).store, "good:claim+weak:evidence")
    assert len(set(run.predictions.groups)) == sets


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
