"""Questions whose plain answer would mislead: giveaway columns, narrow slices, filtered runs, and few val rows."""

from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from sklearn.metrics import f1_score, precision_recall_curve

import featurestore
from featurestore.datasets.labels.giveaways import gives_away
from featurestore.datasets.tasks import join_set
from featurestore.errors import FstoreWarning, InputError
from featurestore.evaluation.fitting import Labelled, Learner
from featurestore.evaluation.questions.shots import draw, held_within
from featurestore.evaluation.questions.slices import slice_rows
from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.linear import Logistic
from featurestore.probes.ridge import Ridge
from featurestore.scores.catalog import MACRO_F1
from featurestore.scores.targets import MULTILABEL
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    rows = make_rows()
    random = np.random.default_rng(0)
    for number, row in enumerate(rows):
        amount = random.normal(10, 3)
        row.update(amount=round(amount, 3), percent=f"{amount * 5:.2f}%", noise=round(random.normal(), 3))
        row.update(fine=f"{row['label']} {number % 2}", source="web" if number // 15 % 2 else "tv")
        row["price"] = 999999 if number == 149 else number % 7
    return Lab(tmp_path_factory.mktemp("misleading"), rows)


@pytest.mark.parametrize(("column", "target"), [("fine", None), ("percent", "amount")])
def test_a_column_that_restates_the_target_is_named(lab, column, target):
    with pytest.warns(FstoreWarning, match=f"{column!r} alone all but gives the target away"):
        featurestore.ridge(lab.store, f"table:{column}+table:noise+table:source", target=target)


def test_a_column_that_only_helps_gives_nothing_away():
    random = np.random.default_rng(0)
    for _ in range(100):
        values = random.integers(random.integers(2, 20), size=60)
        numbers = values + random.normal(size=60) * values.std()
        high = numbers > np.median(numbers)
        sets = [join_set(["high" if each else "low", f"tag {random.integers(3)}"]) for each in high]
        assert not gives_away("regression", list(map(str, numbers)), values, 0.1)
        assert not gives_away("classes", list(map(str, high)), values, 0.1)
        assert not gives_away("multilabel", sets, values, 0.1)


def test_a_number_far_from_train_is_named(lab):
    with pytest.warns(FstoreWarning, match="In price, '999999' lies"):
        [run] = featurestore.ridge(lab.store, "table:price")
    with pytest.warns(FstoreWarning, match="In price, '-500' lies"):
        featurestore.predict(lab.store, run, [{"id": "a", "price": -500}])


def test_a_slice_of_one_class_is_scored_by_that_class(lab):
    [run] = featurestore.ridge(lab.store, "weak:evidence", by="label")
    rows = run.predictions
    for record in run.slices:
        own = rows.labels == record["value"]
        expected = f1_score(rows.labels[own], rows.predicted[own], labels=[record["value"]], average="macro")
        assert record["interval"][0] <= record["scores"]["macro_f1"] == pytest.approx(expected)


def test_sets_are_sliced_by_label_and_dates_by_range():
    slices = slice_rows(np.array(['["a","b"]', '["b"]', "[]", ""], object))
    assert {name: rows.tolist() for name, rows in slices.items()} == {"": [2, 3], "a": [0], "b": [0, 1]}
    days = slice_rows(np.array([f"2024-01-{day:02}" for day in range(1, 31)], object))
    assert (len(days), days["2024-01-01 to 2024-01-06"].tolist()) == (5, list(range(6)))


@may_warn("different --where filters", "different `where` filters")
def test_a_filtered_run_is_no_rival_of_a_whole_one(lab):
    [filtered] = featurestore.ridge(lab.store, "good:claim", where="source=web")
    [whole] = featurestore.ridge(lab.store, "weak:evidence")
    ranked = featurestore.rank([filtered, whole])
    assert [(run.id, run.difference, run.shared_val_score) for run in ranked] == [
        (whole.id, None, None),
        (filtered.id, None, None),
    ]
    page = featurestore.report(lab.store, ranked, out=lab.folder / "report.md").read_text()
    assert "Run 1 is weak:evidence" in page and "run 2" not in page


@pytest.mark.parametrize("classifier", [Ridge([1e6]), Logistic([1e-4], 100)], ids=["ridge", "logistic"])
def test_thresholds_survive_a_refit_under_a_strong_penalty(classifier):
    random = np.random.default_rng(0)
    truth = random.random((500, 4)) < 0.2
    vectors = (4 * truth + random.normal(size=truth.shape)).astype(np.float32)
    labels = np.array([join_set(np.array(list("abcd"))[row]) for row in truth], object)
    # The held-out rows have more of "a" than the rest, as a draw's do by chance.
    held = (np.arange(100) < 25) | (truth[:100, 0] & (np.arange(100) < 60))
    learner = Learner(classifier, True, (4,), MULTILABEL, MACRO_F1)
    model = learner.fit(Labelled(vectors[:100], labels[:100]), held, 0)
    given = model.probabilities(vectors[100:]) > model.thresholds
    assert f1_score(truth[100:], given, average=None).min() > 0.7


@pytest.mark.parametrize("shots", [1, 4])
def test_few_shots_give_each_label_to_some_new_rows(shots):
    random = np.random.default_rng(0)
    truth = random.random((900, 12)) < 0.1
    vectors = (truth @ random.normal(size=(12, 100)) + 2 * random.normal(size=(900, 100))).astype(np.float32)
    labels = np.array([join_set(np.array(list("abcdefghijkl"))[row]) for row in truth], object)
    rows = draw("multilabel", np.arange(400).astype(str), labels[:400], shots, [0])
    few = Labelled(vectors[rows], labels[rows])
    held = held_within("multilabel", few.labels, rows)
    learner = Learner(Ridge([1, 100]), True, (100,), MULTILABEL, MACRO_F1)
    model = learner.fit(few, held, 0) if held.any() else learner.fit_alone(few, 0)
    probabilities = model.probabilities(vectors[400:])
    curves = [precision_recall_curve(*each)[:2] for each in zip(truth[400:].T, probabilities.T, strict=True)]
    best = np.mean([np.max(2 * precision * recall / (precision + recall + 1e-9)) for precision, recall in curves])
    assert f1_score(truth[400:], probabilities > model.thresholds, average="macro") > 0.8 * best


def test_few_val_rows_of_a_label_choose_by_loss():
    random = np.random.default_rng(3)
    truth = random.random((60, 6)) < 0.15
    vectors = np.hstack([truth, np.zeros((60, 20))]) + random.normal(size=(60, 26)) / 2
    parts = [LabelledVectors(vectors[rows].astype(np.float32), truth[rows]) for rows in (slice(45), slice(45, 60))]
    problem = Problem(*parts, (26,), 6, target=MULTILABEL)
    fitted = Logistic([1e-4, 1e-2, 1, 100], 100).fit(problem)
    assert fitted.settings == min(fitted.candidates, key=lambda each: each["val_loss"])["settings"]
    assert not replace(problem, val=LabelledVectors(np.tile(vectors, (3, 1)), np.tile(truth, (3, 1)))).chooses_by_loss


def test_a_new_tables_format_overrides_its_ending(lab):
    [run] = featurestore.ridge(lab.store, "table:source")
    book = openpyxl.Workbook()
    book.active.append(["id", "source"])
    book.active.append(["a", "web"])
    book.save(lab.folder / "new.zip")
    assert list(featurestore.predict(lab.store, run, lab.folder / "new.zip", format="xlsx").ids) == ["a"]


def test_slips_are_named(lab):
    with pytest.raises(InputError, match="Did you mean 'auroc'"):
        featurestore.ridge(lab.store, "good:claim", score="AUROC")
    with pytest.raises(InputError, match="one column's name"):
        featurestore.ridge(lab.store, "good:claim", target=["source", "fine"])
    with pytest.raises(InputError, match="no mask of rows"):
        featurestore.ridge(lab.store, "good:claim", where=np.arange(150) < 50)
    with pytest.raises(InputError, match=r"results\[0\]"):
        featurestore.predict(lab.store, featurestore.ridge(lab.store, "good:claim"))
