"""What chooses and ranks, and what stands beside a score."""

import csv
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import featurestore
from featurestore.errors import FstoreWarning
from featurestore.evaluation.runs.arrays import pack
from featurestore.evaluation.runs.saving import save_predictions
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows, make_vectors
from tests.store import fakes

pytestmark = pytest.mark.slow

RELEASED_STORE = Path(__file__).parents[1] / "store/fixtures/format-1"


def number(row):
    return int(row["id"][1:])


@may_warn("has no vector for")
def test_setups_are_ranked_on_the_val_rows_that_they_share(tmp_path):
    """`part` lacks the hard rows, so its own val score is the higher, though `whole` is better on the others."""
    lab = Lab(tmp_path, make_rows(600))
    corners = np.eye(3, dtype=np.float32)[np.arange(600) // 5 % 3]
    val = np.arange(600) % 5 == 3
    hard = val & (np.arange(600) >= 300)
    slips = val & (np.arange(600) < 30)
    lab.put("whole:claim", np.where(hard[:, None], np.roll(corners, 1, axis=1), corners))
    lab.put("part:claim", np.where(slips[:, None], np.roll(corners, 1, axis=1), corners), lambda r: not hard[number(r)])
    with pytest.warns(FstoreWarning) as caught:
        whole, part = featurestore.svm(lab.store, "part:claim", "whole:claim")
    assert (whole.setup, whole.val_macro_f1, whole.shared_val_macro_f1) == ("whole:claim", pytest.approx(0.5), 1)
    assert part.shared_val_macro_f1 == part.val_macro_f1 == pytest.approx(0.9)
    assert any("ranked on the 60 that they share" in str(each.message) for each in caught)
    assert featurestore.rank(featurestore.list_runs(lab.store))[0].setup == "whole:claim"


def with_copies(folder, copied):
    """Random labels. The rows that `copied` picks repeat the claim, label and vector of a train row."""
    sources = [n - n % 5 if copied(n) else n for n in range(1000)]
    labels = np.random.default_rng(1).choice(["a", "b"], 1000)
    rows = [row | {"claim": f"claim {n}", "label": labels[n]} for row, n in zip(make_rows(1000), sources, strict=True)]
    lab = Lab(folder, rows)
    lab.put("noise:claim", make_vectors(rows, signal=0)[sources])
    return lab


@pytest.mark.parametrize(("every", "protocol", "n_val"), [(10, "splits", 100), (5, "holdout", 120)])
@may_warn("so a fifth of train is held out", "val rows are copies of train rows")
def test_val_rows_copied_from_train_neither_choose_nor_rank(tmp_path, every, protocol, n_val):
    lab = with_copies(tmp_path, lambda n: n % every == 3)
    (run,) = featurestore.knn(lab.store, "noise:claim", k=1)
    assert (run.protocol, run.n_val) == (protocol, n_val)
    assert run.val_macro_f1 < 0.62
    assert "val rows are copies of train rows" in run.notes[0]


@may_warn("Test content also stands in train")
def test_the_score_is_also_given_without_test_rows_copied_from_train(tmp_path):
    lab = with_copies(tmp_path, lambda n: n % 10 == 4)
    (run,) = evaluation = featurestore.knn(lab.store, "noise:claim", k=1)
    rows = run.predictions
    fresh = np.array([name.endswith("9") for name in rows.ids])
    expected = f1_score(rows.labels[fresh], rows.predicted[fresh], average="macro")
    assert (run.n_copies, run.without_copies["macro_f1"]) == (100, pytest.approx(expected))
    assert expected < 0.62 < run.macro_f1
    assert f"{expected:.3f} [" in str(evaluation)


def test_the_table_shows_what_guessing_scores(tmp_path, cli):
    labels = np.random.default_rng(0).choice(list("abcdef"), 3000, p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1])
    lab = Lab(tmp_path, [row | {"label": label} for row, label in zip(make_rows(3000), labels, strict=True)])
    truth = lab.arrays("good:claim", "test")[1]
    shuffles = (np.random.default_rng(seed).permutation(truth) for seed in range(30))
    guessed = np.mean([f1_score(truth, each, average="macro") for each in shuffles])
    line = next(line for line in cli("knn", "good:claim").splitlines() if line.startswith("guessing"))
    assert float(line.split()[1]) == pytest.approx(guessed, abs=0.01)


def test_ties_on_val_go_to_the_lowest_log_loss(lab):
    lab.put("clear:claim", make_vectors(lab.rows, signal=5))
    lab.put("clearer:claim", make_vectors(lab.rows, signal=50))
    first, second = featurestore.logistic(lab.store, "clear:claim", "clearer:claim")
    assert (first.setup, first.val_macro_f1, second.val_macro_f1) == ("clearer:claim", 1, 1)
    assert second.predictions.probabilities.max(axis=1).mean() > 0.99


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (1, 1000)])
def test_a_probe_learns_from_vectors_of_any_scale_or_offset(lab, cli, scale, offset):
    lab.put("odd:claim", make_vectors(lab.rows, signal=3) * scale + offset)
    assert cli("probe", "odd:claim", "--json")[0]["macro_f1"] > 0.9


@may_warn("Text was truncated to fit the model in")
def test_cut_rows_are_counted_wherever_a_score_is_shown(tmp_path, cli):
    store = featurestore.open(tmp_path / "store")
    rows = fakes.make_rows(80)
    fakes.add_rows(store, [row | {"claim": f"long {n}"} if n < 20 else row for n, row in enumerate(rows)], tmp_path)
    fakes.embed(store)
    output = cli("knn")
    assert "10 of 40 train rows, 5 of 20 val rows, 5 of 20 test rows" in output
    assert any(line.startswith("fake:claim") and "5 of 20" in line for line in output.splitlines())
    for suffix, words in (("md", " 5 of 20 |"), ("tex", "& 5 of 20"), ("html", "text truncated in 5 of 20")):
        text = featurestore.report(store, out=tmp_path / f"report.{suffix}").read_text()
        assert words in text
    with featurestore.report(store, out=tmp_path / "report.csv").open() as file:
        assert next(csv.DictReader(file))["n_cut"] == "5"


@may_warn(
    "Rows skipped for a missing vector or", "Text was truncated to fit the model in", "so a fifth of train is held out"
)
def test_a_released_run_is_ranked_and_reported_beside_a_new_one(tmp_path):
    store = featurestore.open(shutil.copytree(RELEASED_STORE, tmp_path / "store"))
    old = featurestore.list_runs(store)[0]
    (new,) = featurestore.logistic(store, old.setup, dataset=old.dataset)
    ranked = featurestore.rank([old, new])
    assert (old.n_groups, [run.n_groups for run in ranked], ranked[1].difference.n_paired) == (None, [6, 6], 6)
    assert old.id in featurestore.report(store, old, new, out=tmp_path / "report.html").read_text()


def test_a_run_that_counted_no_groups_gets_todays_groups_and_interval(tmp_path):
    lab = Lab(tmp_path, [row | {"claim": f"{row['split']} {n // 15}"} for n, row in enumerate(make_rows())])
    (run,) = featurestore.knn(lab.store, "weak:evidence")
    files = {"predictions.npz": pack(vars(run.predictions) | {"groups": None})}
    (ranked,) = featurestore.rank([replace(run, n_groups=None, interval=[0.5, 0.5], file=files.get)])
    assert (ranked.n_groups, ranked.interval) == (10, run.interval)


def test_one_long_id_or_answer_does_not_pad_the_others(lab):
    ids = np.array([f"r{n}" for n in range(2000)] + ["x" * 5000], object)
    assert len(pack({"ids": ids})) < 50_000
    rows = lab.store.dataset().rows("test")
    facts = {"setup": "oracle", "classifier": "zero-shot", "split": "test", "ids": rows.ids}
    tracemalloc.start()
    run = save_predictions(lab.store, lab.store.dataset(), predicted=["y" * 10**6, *rows.labels[1:]], **facts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.predictions.predicted[0] == "y" * 10**6
    assert peak < 50e6  # padded, the answers alone would take 120 MB
