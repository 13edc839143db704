"""Few-shot draws, cross-validation, slices and filters, against scikit-learn and by simulation."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.neighbors import KNeighborsClassifier

import featurestore
from featurestore.datasets.tasks import as_sets, join_set
from featurestore.errors import FstoreError, FstoreWarning
from featurestore.evaluation.questions.shots import draw
from featurestore.evaluation.questions.slices import MOST_SLICES, slice_names, slice_rows
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import SCORES
from featurestore.scores.draws import compare_means, mean_interval
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows

pytestmark = may_warn("Test is left untouched", "No run has a val score")


def with_columns(rows):
    for number, row in enumerate(rows):
        row.update(source=["web", "tv", "web", ""][number // 15 % 4], amount=number // 5 % 3 + number / 400)
        row["tags"] = "|".join([row["label"], *(["early"] if number < 60 else [])])
    return rows


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("questions"), with_columns(make_rows()))


def ids_of(lab, split):
    return np.array([row["id"] for row in lab.rows if row["split"] == split], object)


def test_few_shot_scores_are_the_mean_of_scikit_learns_on_each_draw(lab):
    runs = featurestore.logistic(lab.store, "good:claim", shots=[1, 4], draws=3, c=1, standardize=False)
    assert [(run.shots, run.n_train) for run in runs] == [(4, 12), (1, 3)]
    vectors, labels = lab.arrays("good:claim", "train")
    test, truth = lab.arrays("good:claim", "test")
    for run in runs:
        draws = [draw("classes", ids_of(lab, "train"), labels, run.shots, (0, number)) for number in range(3)]
        assert all(set(Counter(labels[rows]).values()) == {run.shots} for rows in draws)
        assert len({frozenset(rows) for rows in draws}) == 3
        fits = [LogisticRegression().fit(vectors[rows], labels[rows]) for rows in draws]
        expected = [accuracy_score(truth, fit.predict(test)) for fit in fits]
        assert_allclose(run.draws["accuracy"], expected)
        [again] = featurestore.rank([run.id], score="accuracy", store=lab.store)
        assert again.interval[0] < again.test_score == pytest.approx(np.mean(expected))


def test_a_draw_uses_nothing_of_the_rest_of_train_or_val(tmp_path):
    lab = Lab(tmp_path)
    _, labels = lab.arrays("good:claim", "train")
    train = ids_of(lab, "train")
    drawn = {name for number in range(2) for name in train[draw("classes", train, labels, 5, (0, number))]}
    spared = np.array([row["id"] in drawn or row["split"] == "test" for row in lab.rows])
    lab.put("spoilt:claim", np.where(spared[:, None], lab.vectors["good:claim"], 1e4).astype(np.float32))
    for evaluator in (featurestore.logistic, featurestore.knn):
        first, second = evaluator(lab.store, "good:claim", "spoilt:claim", shots=5, draws=2)
        assert (first.draws, first.val_scores) == (second.draws, second.val_scores)
        assert (second.difference.value, second.difference.p_value) == (0, 1)
        assert_array_equal(featurestore.predict(lab.store, second).predicted, second.predictions.predicted)


def test_one_shot_knn_takes_the_nearest_row(lab):
    assert featurestore.knn(lab.store, "good:claim", shots=1, draws=2)[0].settings["k"] == 1


def test_draws_of_sets_cover_each_label_and_draws_of_numbers_the_range():
    ids = np.arange(100).astype(str).astype(object)
    sets = np.array([join_set(["common", *(["rare"] if n < 3 else [])] if n < 90 else []) for n in range(100)], object)
    counts = Counter(name for names in as_sets(sets[draw("multilabel", ids, sets, 3, (0, 0))]) for name in names)
    assert counts["rare"] == 3 <= counts["common"] <= 6
    assert sorted(draw("regression", ids, ids, 5, (0, 0)) // 20) == [0, 1, 2, 3, 4]
    assert {*ids[draw("classes", ids, sets, 2, (0, 0))]} < {
        *ids[::-1][draw("classes", ids[::-1], sets[::-1], 3, (0, 0))]
    }


@may_warn("Train has no row labelled")
@pytest.mark.parametrize(("target", "task"), [("amount", "regression"), ("tags", "multilabel"), (None, None)])
@pytest.mark.parametrize(
    ("evaluator", "asked"),
    [("svm", {"shots": 8, "draws": 2}), ("knn", {"cv": 2}), ("ridge", {"cv": 3, "shots": 7, "draws": 2})],
)
def test_every_question_serves_every_task(lab, evaluator, target, task, asked):
    options = {"target": target, "task": task, "by": "source", "where": {"source": ["web", "tv"]}}
    [run] = getattr(featurestore, evaluator)(lab.store, "good:claim", **asked, **options)
    assert run.interval[0] <= run.test_score <= run.interval[1]
    assert sum(each["n_test"] for each in run.slices) == run.n_test == (96 if "cv" in asked else 24)


def test_intervals_cover_the_luck_of_draws_and_of_test_rows():
    """Each draw has its own skill, and each row its own difficulty."""
    random = np.random.default_rng(0)
    truth = np.zeros(150, int)
    covered = 0
    false_wins = 0
    for _ in range(200):
        hardness = random.random(150)
        draws, rivals = (
            [Answers(truth, (hardness > random.uniform(0.4, 0.9)).astype(int)) for _ in range(4)] for _ in range(2)
        )
        low, high = mean_interval(SCORES["accuracy"], draws)
        covered += low <= 0.65 <= high
        false_wins += compare_means(SCORES["accuracy"], draws, rivals).p_value < 0.05
    assert covered >= 0.93 * 200
    assert false_wins <= 0.07 * 200


def test_cross_validation_pools_train_and_val_keeps_groups_and_leaves_test(tmp_path):
    rows = make_rows()
    for number, row in enumerate(rows):  # twins share a claim
        row["claim"] = f"claim {number % 75}"
    lab = Lab(tmp_path, rows)
    lab.put("twin:claim", np.tile(np.random.default_rng(0).standard_normal((75, 20), np.float32), (2, 1)))
    with pytest.warns(FstoreWarning, match="Test is left untouched"):
        [run] = featurestore.knn(lab.store, "twin:claim", k=1, cv=3)
    assert sorted(run.predictions.ids) == sorted([*ids_of(lab, "train"), *ids_of(lab, "val")])
    assert (run.protocol, run.n_groups) == ("cross-validation", 60)
    assert run.accuracy < 0.6  # a twin in another fold would make it 1
    seen = [row["split"] != "test" for row in rows]
    final = KNeighborsClassifier(1).fit(
        lab.vectors["twin:claim"][seen], [row["label"] for row in rows if row["split"] != "test"]
    )
    assert_array_equal(featurestore.predict(lab.store, run).predicted, final.predict(lab.vectors["twin:claim"][4::5]))


def test_cross_validation_tells_apart_rows_whose_splits_share_ids(tmp_path):
    store = featurestore.open(tmp_path)
    labels = ["a", "b"] * 10
    parts = {split: {"id": list(range(20)), "text": [f"{split} {n}" for n in range(20)]} for split in ("train", "val")}
    parts["train"]["label"] = labels
    parts["val"]["label"] = labels[::-1]
    store.add_dataset("d", {split: pa.table(part) for split, part in parts.items()})
    for split, part in parts.items():
        store.import_vectors(
            "m:text", np.float32([[label == "a"] for label in part["label"]]), split=split, table_order=True
        )
    [run] = featurestore.knn(store, cv=4, k=1, by="split")
    assert (run.accuracy, run.n_test, run.predictions.ids[20]) == (1, 40, "val/0")
    assert featurestore.SavedClassifier(store, run).predict(np.float32([[1], [0]])).tolist() == ["a", "b"]


def test_slices_equal_scikit_learn_and_are_printed(cli, lab):
    [run] = featurestore.knn(lab.store, "weak:evidence", by="Source")
    sources = np.array([row["source"] for row in lab.rows[4::5]])
    for record in featurestore.load_run(lab.store, run.id).slices:
        rows = sources == record["value"]
        truth = run.predictions.labels[rows]
        expected = f1_score(truth, run.predictions.predicted[rows], labels=np.unique(truth), average="macro")
        assert record["interval"][0] <= record["scores"]["macro_f1"] == pytest.approx(expected)
    scores = featurestore.rank([run], by="source").slices_to_pandas()["macro_f1"].tolist()
    assert scores == sorted(scores) and len(scores) == 3
    assert "(blank)" in cli("knn", "weak:evidence", "--by", "source", "--store", lab.store.location)
    assert f"{run.macro_f1:.3f}" in cli("ls", "--runs", "--store", lab.store.location)


def test_numbers_are_sliced_into_ranges_and_rare_cells_share_a_slice():
    names = slice_names(np.array([*map(str, range(100)), ""], object))
    assert Counter(names) == {f"{low} to {low + 19}": 20 for low in range(0, 100, 20)} | {"": 1}
    assert len(slice_rows(np.array([f"user {n}" for n in range(999)], object))) == MOST_SLICES


def test_a_filter_equals_a_table_of_those_rows(lab):
    [run] = featurestore.logistic(lab.store, "good:claim", where="source=web", c=1, standardize=False)
    chosen = {
        split: np.array([row["source"] == "web" for row in lab.rows if row["split"] == split])
        for split in ("train", "test")
    }
    vectors, labels = lab.arrays("good:claim", "train")
    fit = LogisticRegression().fit(vectors[chosen["train"]], labels[chosen["train"]])
    expected = fit.predict_proba(lab.arrays("good:claim", "test")[0][chosen["test"]])
    assert_allclose(run.predictions.probabilities, expected, atol=1e-3)
    assert not run.left_out


def test_an_experiment_file_asks_them_too(lab, tmp_path):
    step = 'kind = "ridge"\nshots = [2, 3]\ndraws = 2\nby = "source"\nwhere = { source = ["web", "tv"] }'
    (tmp_path / "e.toml").write_text(f'setups = ["good:claim + table:source"]\n[[evaluate]]\n{step}')
    first, second = (featurestore.run(lab.store, tmp_path / "e.toml", out=tmp_path / "e.md") for _ in range(2))
    assert [(run.shots, len(run.slices)) for run in first.evaluation] == [(3, 2), (2, 2)]
    assert [run.id for run in first.evaluation] == [run.id for run in second.evaluation]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shots": 0}, "1 or more"),
        ({"shots": 1.5}, "whole number"),
        ({"draws": 3}, "needs shots"),
        ({"cv": 1}, "2 or more"),
        ({"cv": 500}, "too few for 500 folds"),
        ({"shots": 1, "target": "amount"}, "needs 2 or more"),
        ({"by": "sorce"}, "Did you mean 'source'"),
        ({"where": "source=radio"}, "No row has 'radio'"),
        ({"where": "split=train"}, "No test row has"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(lab, options, said):
    with pytest.raises(FstoreError, match=said):
        featurestore.knn(lab.store, "good:claim", **options)
