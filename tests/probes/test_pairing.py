"""Which rows are resampled together, and which are paired."""

import numpy as np
import pytest

import featurestore
from featurestore.errors import FstoreWarning
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows, make_vectors
from tests.store.fakes import add_rows, embed
from tests.store.fakes import make_rows as claims

pytestmark = pytest.mark.slow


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
    assert copied[0].setup == "good:claim" and copied[0].n_groups == copied[1].n_groups == 60
    assert copied[0].interval == pytest.approx(once[0].interval, abs=0.02)
    assert np.ptp(copied[1].difference.interval) == pytest.approx(np.ptp(once[1].difference.interval), abs=0.03)


def test_rows_that_share_one_cell_of_two_are_resampled_together(tmp_path):
    widths = []
    for lab in once_and_copied(tmp_path):
        lab.put("weak:evidence", make_vectors(lab.rows, signal=0, seed=1) / 100)
        widths.append(np.ptp(featurestore.knn(lab.store, "good:claim+weak:evidence", k=1)[0].interval))
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def with_sources(source):
    """Train and test each have twenty claims of six rows."""
    return [
        row | {"split": split, "id": f"{split}{n}", "claim": f"{split} {n // 6}", "evidence": source(split, n)}
        for split in ("train", "test")
        for n, row in enumerate(make_rows(120))
    ]


@pytest.mark.parametrize(
    ("source", "groups"),
    [
        pytest.param(lambda split, n: f"{split} source {n // 12}", 10, id="new to the test"),
        pytest.param(lambda split, n: f"{split} source {n // 60}", 2, id="new and huge"),
        pytest.param(lambda split, n: f"source {n % 3}", 20, id="a category"),
        pytest.param(lambda split, n: "none" if n % 2 else f"{split} source {n}", 20, id="a placeholder"),
        pytest.param(lambda split, n: f"source {n // 30 if split == 'test' or n % 30 == 0 else -n}", 4, id="a leak"),
        pytest.param(lambda split, n: f"{split} {n // 12 * 2}", 10, id="in another column"),
    ],
)
@may_warn(
    "Rows that share a common value of",
    "Test content also stands in train",
    "The setups have different val rows",
    "so a fifth of train is held out",
    "too few to show anything",
)
def test_any_value_but_a_category_links_rows_whatever_a_setup_shows(tmp_path, source, groups):
    runs = featurestore.knn(Lab(tmp_path, with_sources(source)).store)
    assert [run.n_groups for run in runs] == [groups, groups]


def test_fewer_claims_give_a_wider_interval_and_the_table_says_so(tmp_path, cli):
    widths = []
    for count in (8, 5, 4):
        rows = [row | {"claim": f"{row['split']} {n // 5 % count}"} for n, row in enumerate(make_rows(600))]
        lab = Lab(tmp_path / str(count), [row | {"label": "ab"[int(row["claim"][-1]) % 2]} for row in rows])
        shown = [(row["label"] == "b") ^ (row["claim"] == "test 0") for row in lab.rows]
        lab.put("good:claim", np.outer(shown, np.ones(4, np.float32)))
        output = cli("svm", "good:claim", "--store", lab.store.location)
        assert f"120 rows in {count} groups" in output
        assert ("too few to show anything" in output) == (count < 6)
        widths.append(np.ptp(featurestore.list_runs(lab.store)[-1].interval))
    assert 0.4 < widths[0] <= widths[1] <= widths[2]


@may_warn("so a fifth of train is held out", "so an edit in any column makes")
def test_the_name_of_an_import_changes_no_interval_and_no_p_value(tmp_path):
    lab = Lab(tmp_path, with_sources(lambda split, n: f"{split} evidence {n}"))
    found = []
    for name in ("claim", "evidence", "embedding"):
        lab.put(f"one:{name}", lab.vectors["good:claim"])
        lab.put(f"two:{name}", lab.vectors["weak:evidence"])
        first, second = featurestore.knn(lab.store, f"one:{name}", f"two:{name}")
        found.append((first.interval, second.difference.interval, second.difference.p_value))
    assert found[0] == found[1] == found[2]


def test_a_report_across_a_label_edit_names_the_rows_left_out(tmp_path):
    lab = Lab(tmp_path)
    first = featurestore.knn(lab.store, "good:claim")
    lab.add([row | {"label": "yes"} if row["id"] in ("r4", "r9") else row for row in lab.rows])
    second = featurestore.logistic(lab.store, "good:claim")
    text = featurestore.report(lab.store, first, [second[0].id], out=tmp_path / "r.md").read_text()
    assert "leaves out the 2 relabelled of 30 test rows" in text


def test_unscored_views_are_named(tmp_path):
    store = featurestore.open(tmp_path / "store")
    add_rows(store, claims(60), tmp_path)
    embed(store, views=("mean", "cls"))
    with pytest.warns(FstoreWarning, match="fake:claim:cls"):
        featurestore.knn(store)
