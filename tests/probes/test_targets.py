"""Numbers and sets of labels through every evaluator, against scikit-learn."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.special import expit, logit
from scipy.stats import spearmanr
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import accuracy_score, f1_score, log_loss, precision_recall_curve, r2_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.svm import LinearSVC, LinearSVR

import featurestore
from featurestore.errors import FstoreWarning, InputError
from featurestore.probes import linear
from featurestore.probes.solvers import whitened
from featurestore.probes.solvers.ridge_path import RidgePath
from featurestore.scores.targets.thresholds import choose_thresholds
from tests.expected import may_warn
from tests.probes.stores import Lab, TaskLab, make_rows

SETUP = "good:claim"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return TaskLab(tmp_path_factory.mktemp("tasks"))


def numbers(run):
    return run.predictions.predicted.astype(float)


def sets(run):
    return np.array([[tag in json.loads(row) for tag in TaskLab.TAGS] for row in run.predictions.predicted])


def best_f1(truth, probabilities):
    precision, recall, _ = precision_recall_curve(truth, probabilities)
    return (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()


@pytest.mark.parametrize("shape", [(60, 9), (9, 60)])
def test_the_ridge_path_equals_scikit_learn_at_each_penalty(shape, little_memory):
    little_memory()
    random = np.random.default_rng(0)
    vectors = (random.standard_normal(shape) + 50).astype(np.float32)
    vectors[:, 1] = vectors[:, 0]
    targets = random.standard_normal((len(vectors), 3))
    path = RidgePath(vectors, targets)
    for alpha in (1e-3, 1, 1e3):
        reference = Ridge(alpha).fit(vectors.astype(float), targets)
        weight, bias = path.solve(alpha)
        np.testing.assert_allclose(weight, reference.coef_, atol=1e-8)
        np.testing.assert_allclose(bias, reference.intercept_, atol=1e-6)


def test_ridge_chooses_its_penalty_on_val_and_scores_numbers(tasks):
    (run,) = featurestore.ridge(tasks.store, SETUP, target="amount", score="rmse", standardize=False)
    fits = [Ridge(alpha).fit(*tasks.arrays("amount", "train")) for alpha in run.options["alpha"]]
    best = max(fits, key=lambda fit: fit.score(*tasks.arrays("amount", "val")))
    vectors, truth = tasks.arrays("amount", "test")
    np.testing.assert_allclose(numbers(run), best.predict(vectors))
    assert run.scores["spearman"] == pytest.approx(spearmanr(truth, numbers(run)).statistic)
    assert run.scores["r2"] == pytest.approx(r2_score(truth, numbers(run)))
    assert run.interval[0] < run.scores["rmse"] < run.interval[1]
    found = json.loads(json.dumps(run.to_json(), allow_nan=False))
    assert (found["task"], found["target"], found["score"], found["macro_f1"]) == ("regression", "amount", "rmse", None)


@pytest.mark.parametrize(("name", "reference"), [("ridge", RidgeClassifier()), ("svm", LinearSVC(dual=False))])
def test_margins_give_scikit_learns_classes_at_the_temperature_that_suits_val(tasks, name, reference):
    options = {"alpha": 1, "standardize": False} if name == "ridge" else {}
    (run,) = getattr(featurestore, name)(tasks.store, SETUP, **options)
    reference.fit(*tasks.arrays("label", "train"))
    assert run.predictions.predicted.tolist() == reference.predict(tasks.arrays("label", "test")[0]).tolist()
    vectors, truth = tasks.arrays("label", "val")
    given = featurestore.SavedClassifier(tasks.store, run)(vectors)
    losses = [log_loss(truth, given**power / (given**power).sum(1, keepdims=True)) for power in (0.6, 1, 1.6)]
    assert np.argmin(losses) == 1


def test_ridge_ranks_each_label_as_scikit_learn_does_and_is_calibrated(tasks):
    (run,) = featurestore.ridge(tasks.store, SETUP, target="tags", alpha=10, standardize=False)
    vectors, truth = tasks.arrays("tags", "val")
    given = featurestore.SavedClassifier(tasks.store, run)(vectors)
    expected = Ridge(10).fit(*tasks.arrays("tags", "train")).predict(vectors)
    assert np.corrcoef(logit(given).T, expected.T).diagonal(4) == pytest.approx(1)
    assert given.mean(axis=0) == pytest.approx(truth.mean(axis=0), abs=0.02)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("target", ["tags", "label", "side"])
@pytest.mark.parametrize("name", ["logistic", "svm"])
def test_the_linear_solver_finds_scikit_learns_optimum(tasks, monkeypatch, name, target, class_weight):
    monkeypatch.setattr(getattr(linear, name.title()), "large", 0)
    options = {"target": target, "c": [0.1, 1], "class_weight": class_weight, "standardize": False}
    (run,) = getattr(featurestore, name)(tasks.store, SETUP, **options)
    shared = {"C": run.settings["C"], "class_weight": class_weight, "tol": 1e-10}
    reference = LinearSVC(dual=False, **shared) if name == "svm" else LogisticRegression(solver="newton-cg", **shared)
    reference = OneVsRestClassifier(reference) if target == "tags" else reference
    vectors, truth = tasks.arrays(target, "train")
    weights = run.arrays("weights.npz")
    found = vectors @ weights["model.weight"].T + weights["model.bias"]
    found = found[:, 1] - found[:, 0] if target == "side" else found
    np.testing.assert_allclose(found, reference.fit(vectors, truth).decision_function(vectors), atol=0.03)


@pytest.mark.parametrize("limit", ["MAX_EIGEN", "MAX_WHITENED"])
def test_wider_setups_have_the_same_optimum(tasks, monkeypatch, limit):
    (expected,) = featurestore.logistic(tasks.store, SETUP, target="tags", c=0.1)
    monkeypatch.setattr(whitened, limit, 0)
    (run,) = featurestore.logistic(tasks.store, SETUP, target="tags", c=0.1)
    np.testing.assert_allclose(run.predictions.probabilities, expected.predictions.probabilities, atol=2e-3)


def test_thresholds_are_saved_and_give_the_scores_on_val_and_test(tasks):
    (run,) = featurestore.logistic(tasks.store, SETUP, target="tags")
    saved = featurestore.SavedClassifier(tasks.store, run.id)
    vectors, truth = tasks.arrays("tags", "val")
    assert run.val_score == pytest.approx(
        f1_score(truth, saved(vectors) > list(run.thresholds.values()), average="macro")
    )
    vectors, truth = tasks.arrays("tags", "test")
    assert np.array_equal(sets(run), saved(vectors) > list(run.thresholds.values()))
    assert saved.predict(vectors).tolist() == list(map(json.loads, run.predictions.predicted))
    assert list(run.f1.values()) == pytest.approx(f1_score(truth, sets(run), average=None))
    assert run.scores["micro_f1"] == pytest.approx(f1_score(truth, sets(run), average="micro"))


def test_thresholds_do_better_on_new_rows_than_those_of_the_best_f1_on_val():
    random = np.random.default_rng(0)
    logits = random.normal(-4, 1.5, (3400, 100))
    truth = random.random(logits.shape) < expit(logits)
    probabilities = expit(logits / 2 - 1)
    best = []
    for labels, given in zip(truth[:400].T, probabilities[:400].T, strict=True):
        precision, recall, cuts = precision_recall_curve(labels, given)
        best.append(cuts[np.argmax(precision * recall / np.maximum(precision + recall, 1e-12))])
    chosen = choose_thresholds(truth[:400], probabilities[:400], "macro_f1")
    ours, theirs = (f1_score(truth[400:], probabilities[400:] > each, average="macro") for each in (chosen, best))
    assert ours > theirs + 0.01


def test_a_label_that_val_separates_is_cut_in_the_gap():
    probabilities = np.array([[*np.linspace(0.01, 0.2, 90), 0.21, *np.linspace(0.9, 0.99, 9)]]).T
    assert choose_thresholds(probabilities > 0.205, probabilities, "macro_f1") == pytest.approx([0.205])


@pytest.mark.parametrize("seed", range(4))
def test_a_shared_threshold_is_the_best_also_among_ties(seed):
    random = np.random.default_rng(seed)
    probabilities = random.integers(0, 8, (40, 3)) / 7
    truth = random.random((40, 3)) < probabilities
    candidates = [probabilities > threshold for threshold in np.arange(7) / 7]
    chosen = probabilities > choose_thresholds(truth, probabilities, "accuracy")
    assert accuracy_score(truth, chosen) == max(accuracy_score(truth, each) for each in candidates)
    chosen = probabilities > choose_thresholds(truth, probabilities, "micro_f1")
    assert f1_score(truth, chosen, average="micro") == pytest.approx(best_f1(truth.ravel(), probabilities.ravel()))


def test_svm_on_numbers_is_scikit_learns_svr(tasks):
    (run,) = featurestore.svm(tasks.store, SETUP, target="amount")
    vectors, truth = tasks.arrays("amount", "train")
    reference = LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive", dual=False, tol=1e-10)
    reference.fit(vectors, (truth - truth.mean()) / truth.std())
    expected = reference.predict(tasks.arrays("amount", "test")[0]) * truth.std() + truth.mean()
    np.testing.assert_allclose(numbers(run), expected, atol=0.1)


def test_logistic_on_numbers_fits_ridge_and_says_so(tasks):
    with pytest.warns(FstoreWarning, match="`ridge` is fitted"):
        (run,) = featurestore.logistic(tasks.store, SETUP, target="amount")
    assert run.scores == featurestore.ridge(tasks.store, SETUP, target="amount")[0].scores


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_knn_equals_scikit_learn(tasks, weights):
    vectors = tasks.arrays("tags", "test")[0]
    (run,) = featurestore.knn(tasks.store, SETUP, target="amount", weights=weights)
    expected = KNeighborsRegressor(7, weights=weights).fit(*tasks.arrays("amount", "train")).predict(vectors)
    np.testing.assert_allclose(numbers(run), expected, rtol=1e-6)
    np.testing.assert_allclose(featurestore.SavedClassifier(tasks.store, run)(vectors), expected, rtol=1e-6)
    (run,) = featurestore.knn(tasks.store, SETUP, target="tags", weights=weights)
    shares = KNeighborsClassifier(7, weights=weights).fit(*tasks.arrays("tags", "train")).predict_proba(vectors)
    np.testing.assert_allclose(run.predictions.probabilities, np.array(shares)[:, :, 1].T, atol=1e-6)


@pytest.mark.parametrize("target", ["amount", "tags"])
def test_the_neural_probe_learns_as_plain_torch_does_and_predicts_again(tasks, target):
    from benchmarks.grid import PlainMlp

    def plain(width, classes, widths, hidden, dropout):
        return PlainMlp(widths, hidden, dropout, classes)

    options = {"target": target, "hidden": 64, "dropout": 0.0, "lr": 0.02, "epochs": 6, "device": "cpu"}
    vectors = tasks.arrays(target, "test")[0]
    found = []
    for classifier in (None, plain):
        (run,) = featurestore.probe(tasks.store, SETUP, classifier=classifier, **options)
        saved = featurestore.SavedClassifier(tasks.store, run, classifier, "cpu")
        assert saved.outputs(vectors).predicted.tolist() == run.predictions.predicted.tolist()
        assert run.scores["r2" if target == "amount" else "auroc"] > 0.7
        found.append(saved(vectors))
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("target", ["amount", "tags"])
def test_halving_searches_a_grid_for_any_task(tasks, target):
    grid = {"lr": [1e-6, 1e-2], "hidden": [64]}
    (run,) = featurestore.probe(tasks.store, SETUP, target=target, grid=grid, halving=True, epochs=5, seeds=2)
    assert (run.settings["lr"], [each["pruned"] for each in run.candidates]) == (1e-2, [True, False])
    assert len(set(run.seeds[run.score])) == 2


def test_own_estimators_take_numbers_and_sets(tasks):
    vectors = tasks.arrays("tags", "test")[0]
    (run,) = featurestore.probe(tasks.store, SETUP, target="amount", classifier=Ridge())
    np.testing.assert_allclose(numbers(run), Ridge().fit(*tasks.arrays("amount", "train")).predict(vectors), rtol=1e-5)
    (run,) = featurestore.probe(tasks.store, SETUP, target="tags", classifier=LogisticRegression())
    reference = OneVsRestClassifier(LogisticRegression()).fit(*tasks.arrays("tags", "train"))
    np.testing.assert_allclose(run.predictions.probabilities, reference.predict_proba(vectors), atol=5e-3)
    (run,) = featurestore.probe(tasks.store, SETUP, target="tags", classifier=RandomForestClassifier(5))
    shares = RandomForestClassifier(5, random_state=0).fit(*tasks.arrays("tags", "train")).predict_proba(vectors)
    np.testing.assert_allclose(run.predictions.probabilities, np.array(shares)[:, :, 1].T)


@pytest.mark.parametrize("splits", [("train", "train", "test"), ("train",)])
@may_warn("There is no")
def test_with_no_val_or_test_the_scores_are_earned(tmp_path, splits):
    lab = TaskLab(tmp_path, splits)
    for target, earned in (("amount", 0.85), ("tags", 0.7)):
        (run,) = featurestore.ridge(lab.store, SETUP, target=target, alpha=[1, 100], control=True)
        assert run.test_score > earned > run.control[run.score] + 0.15


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ridge", {"target": "amount", "score": "macro_f1"}, "spearman"),
        ("ridge", {"alpha": 0}, "above 0"),
        ("svm", {"target": "amount", "class_weight": "balanced"}, "no classes to weight"),
        ("probe", {"target": "amount", "classifier": LogisticRegression()}, "Use a regressor"),
        ("probe", {"target": "tags", "classifier": Ridge()}, "regressor"),
        ("probe", {"target": "tags", "classifier": torch.nn.Linear(12, 1)}, "4 logits"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(tasks, name, options, message):
    with pytest.raises(InputError, match=message):
        getattr(featurestore, name)(tasks.store, SETUP, **options)


def test_a_feature_that_shows_the_target_is_refused(tmp_path):
    lab = Lab(tmp_path, [row | {"claim": f"topic {n % 2}"} for n, row in enumerate(make_rows())])
    with pytest.raises(InputError, match="shows the target 'claim'"):
        featurestore.ridge(lab.store, "weak:evidence+good:claim", target="claim")


def test_runs_of_different_targets_are_not_ranked_together(tasks):
    runs = [featurestore.knn(tasks.store, SETUP, target=target)[0] for target in ("side", "label")]
    with pytest.raises(InputError, match="predict different things: side"):
        featurestore.rank(runs)


def test_predicting_from_arrays_imports_no_large_library():
    heavy = "{'torch', 'sklearn', 'pyarrow', 'scipy', 'featurestore.store'}"
    code = f"import sys, featurestore.probes.saved; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
