import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import featurestore
from benchmarks.grid import PlainMlp
from featurestore.errors import InputError
from featurestore.evaluation.runs.saved_classifier import SavedClassifier
from featurestore.probes import linear
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows, make_vectors

pytestmark = pytest.mark.slow

BOTH = "good:claim+weak:evidence"
OWN_FILE = """
from sklearn.naive_bayes import GaussianNB
from torch import nn

def net(width, classes):
    return nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, classes))

def broken(width, classes):
    return 1 / 0
"""


def test_logistic_equals_scikit_learns_pipeline_with_c_chosen_on_val(lab):
    (run,) = featurestore.logistic(lab.store, BOTH)
    (val, val_labels), (test, _) = lab.arrays(BOTH, "val"), lab.arrays(BOTH, "test")
    fits = [make_pipeline(StandardScaler(), LogisticRegression(C=c)) for c in run.options["C"]]
    scores = [f1_score(val_labels, fit.fit(*lab.arrays(BOTH, "train")).predict(val), average="macro") for fit in fits]
    assert [each["val_macro_f1"] for each in run.candidates] == pytest.approx(scores)
    np.testing.assert_allclose(run.predictions.probabilities, fits[np.argmax(scores)].predict_proba(test), atol=1e-3)


@pytest.mark.parametrize("labels", [("maybe", "no", "yes"), ("no", "yes")])
@pytest.mark.parametrize("large", [False, True])
def test_svm_finds_liblinears_optimum(tmp_path, monkeypatch, labels, large):
    lab = Lab(tmp_path, [row for row in make_rows(300) if row["label"] in labels])
    lab.put("pooled:claim", lab.vectors["weak:evidence"] * np.geomspace(0.1, 10, 18, dtype="f") + 20)
    monkeypatch.setattr(linear.Svm, "large", 0 if large else 2**30)
    (run,) = featurestore.svm(lab.store, "pooled:claim")
    reference = LinearSVC(dual=False, tol=1e-10).fit(*lab.arrays("pooled:claim", "train"))
    weights = run.arrays("weights.npz")["model.weight"]
    np.testing.assert_allclose(weights if len(labels) > 2 else np.diff(weights, axis=0), reference.coef_, atol=5e-3)
    assert run.predictions.predicted.tolist() == reference.predict(lab.arrays("pooled:claim", "test")[0]).tolist()
    assert not run.notes


@pytest.mark.parametrize("labels", [("maybe", "no", "yes"), ("no", "yes")])
def test_large_logistic_finds_scikit_learns_optimum(tmp_path, monkeypatch, labels):
    lab = Lab(tmp_path, [row for row in make_rows(300) if row["label"] in labels])
    lab.put("pooled:claim", lab.vectors["weak:evidence"] + 5)
    monkeypatch.setattr(linear.Logistic, "large", 0)
    (run,) = featurestore.logistic(lab.store, "pooled:claim", c=0.05, standardize=False)
    reference = LogisticRegression(C=0.05, solver="newton-cholesky").fit(*lab.arrays("pooled:claim", "train"))
    expected = reference.predict_proba(lab.arrays("pooled:claim", "test")[0])
    np.testing.assert_allclose(run.predictions.probabilities, expected, atol=2e-3)
    assert not run.notes


@pytest.mark.parametrize(
    ("name", "reference"),
    [("logistic", LogisticRegression(solver="newton-cholesky", tol=1e-10)), ("svm", LinearSVC(dual=False, tol=1e-10))],
)
def test_more_columns_than_rows_give_scikit_learns_optimum(lab, monkeypatch, name, reference):
    lab.put("wide:claim", make_vectors(lab.rows, width=300, signal=0.3) * np.geomspace(0.05, 1, 300, dtype="f") + 2)
    monkeypatch.setattr(getattr(linear, name.title()), "large", 0)
    (run,) = getattr(featurestore, name)(lab.store, "wide:claim", c=1.0, standardize=False)
    vectors, labels = lab.arrays("wide:claim", "train")
    reference.fit(vectors.astype(np.float64), labels)
    np.testing.assert_allclose(run.arrays("weights.npz")["model.weight"], reference.coef_, atol=2e-3)
    assert run.predictions.predicted.tolist() == reference.predict(lab.arrays("wide:claim", "test")[0]).tolist()


@pytest.mark.parametrize("name", ["logistic", "svm"])
@pytest.mark.parametrize("cells", [0, 2**30])
@may_warn("The logistic solver did not converge at C", "The svm solver did not converge at C")
def test_a_solver_says_when_it_did_not_converge(lab, monkeypatch, name, cells):
    monkeypatch.setattr(getattr(linear, name.title()), "large", cells)
    assert "did not converge" in getattr(featurestore, name)(lab.store, BOTH, max_iter=1, c=1.0).notes[0]


def test_an_estimator_is_seeded_and_searched_on_val(lab):
    forest = RandomForestClassifier(5)
    (run,) = featurestore.probe(lab.store, BOTH, classifier=forest, grid={"max_depth": [1, 4]}, seed=7, seeds=3)
    reference = RandomForestClassifier(5, random_state=7, **run.settings).fit(*lab.arrays(BOTH, "train"))
    np.testing.assert_allclose(run.predictions.probabilities, reference.predict_proba(lab.arrays(BOTH, "test")[0]))
    assert (run.classifier, len(run.candidates), len(set(run.seeds["macro_f1"]))) == ("RandomForestClassifier", 2, 3)
    assert not hasattr(forest, "classes_")


def test_an_estimator_with_no_probabilities_keeps_its_predictions(lab):
    (run,) = featurestore.probe(lab.store, BOTH, classifier=RidgeClassifier)
    expected = RidgeClassifier().fit(*lab.arrays(BOTH, "train")).predict(lab.arrays(BOTH, "test")[0])
    assert run.predictions.predicted.tolist() == expected.tolist()


def test_a_torch_module_gets_the_built_in_training(lab):
    def plain(width, classes, widths, hidden, dropout):
        return PlainMlp(widths, hidden, dropout, classes)

    state, options = torch.get_rng_state(), {"hidden": 32, "dropout": 0.0, "epochs": 4, "device": "cpu"}
    (own,), (built_in,) = (featurestore.probe(lab.store, BOTH, classifier=each, **options) for each in (plain, None))
    np.testing.assert_allclose(own.predictions.probabilities, built_in.predictions.probabilities, atol=1e-4)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["net", "GaussianNB"])
def test_a_classifier_from_a_file_predicts_again_only_when_its_code_is_named(lab, cli, name):
    (file := lab.folder / "own.py").write_text(OWN_FILE)
    (result,) = cli("probe", BOTH, "--classifier", f"own.py:{name}", "--json", *["--batch-size", 89] * (name == "net"))
    run = featurestore.load_run(lab.store, result["run"])
    again = SavedClassifier(lab.store, run, f"own.py:{name}")(lab.arrays(BOTH, "test")[0])
    np.testing.assert_allclose(again, run.predictions.probabilities, atol=1e-6)
    with pytest.raises(InputError, match=f"classifier='own.py:{name}"):
        SavedClassifier(lab.store, run)
    file.write_text(OWN_FILE + "edited = True")
    with pytest.raises(InputError, match="has changed"):
        SavedClassifier(lab.store, run, f"own.py:{name}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("own.py", "FILE.py:NAME"),
        ("gone.py:net", "no file gone.py"),
        ("own.py:nett", "Did you mean 'net'"),
        ("own.py:broken", "own.py:9: ZeroDivisionError"),
        (LinearRegression(), "regressor"),
        (torch.nn.Linear(38, 5), "3 logits"),
        (3, "no scikit-learn estimator"),
    ],
)
def test_a_bad_classifier_is_explained(lab, monkeypatch, source, message):
    monkeypatch.chdir(lab.folder)
    (lab.folder / "own.py").write_text(OWN_FILE)
    with pytest.raises(InputError, match=message):
        featurestore.probe(lab.store, BOTH, classifier=source)
    assert not lab.store.runs.list()


def test_a_setup_is_a_torch_dataset(lab):
    rows = featurestore.torch_dataset(lab.store, BOTH, "val")
    ((vectors, targets),) = torch.utils.data.DataLoader(rows, batch_size=100)
    expected, labels = lab.arrays(BOTH, "val")
    assert (vectors.tolist(), [rows.classes[n] for n in targets]) == (expected.tolist(), labels.tolist())
    assert rows.widths == (20, 18)
