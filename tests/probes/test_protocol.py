import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier

import featurestore
from featurestore.errors import StaleError
from featurestore.evaluation.folds import assign_folds
from tests.expected import may_warn
from tests.probes.stores import LABELS, Lab, make_rows, make_vectors

pytestmark = pytest.mark.slow

BOTH = "good:claim+weak:evidence"
SEARCHES = {
    "knn": {"k": [1, 5, 9]},
    "svm": {"c": [0.001, 1.0]},
    "logistic": {"c": [0.001, 1.0]},
    "probe": {"lr": [1e-3, 3e-2], "hidden": 64, "epochs": 4, "standardize": True},
}


def evaluate(name, store, *setups, **options):
    return getattr(featurestore, name)(store, *setups, **SEARCHES[name], **options)


def test_the_json_holds_what_scikit_learn_gives_on_rows_joined_by_id(lab, cli):
    first, second = results = cli("knn", "weak:evidence", BOTH, "--json")
    for result in results:
        test, labels = lab.arrays(result["setup"], "test")
        predicted = KNeighborsClassifier(7).fit(*lab.arrays(result["setup"], "train")).predict(test)
        assert result["f1"] == pytest.approx(dict(zip(LABELS, f1_score(labels, predicted, average=None), strict=True)))
        assert result["interval"][0] < result["macro_f1"] < result["interval"][1]
        assert (result["n_test"], lab.store.runs.load(result["run"])["setup"]) == (30, result["setup"])
    assert (first["setup"], first["difference"]) == (BOTH, None)
    assert second["difference"]["macro_f1"] == pytest.approx(second["macro_f1"] - first["macro_f1"])
    assert first["baseline"]["macro_f1"] == pytest.approx(1 / 6)


@pytest.mark.parametrize("name", SEARCHES)
@may_warn("so such test rows are always missed")
def test_test_labels_change_no_choice_and_no_prediction(lab, name):
    (before,) = evaluate(name, lab.store, BOTH)
    lab.add(
        [row | {"label": "a new one"} if row["split"] == "test" and n % 2 else row for n, row in enumerate(lab.rows)]
    )
    (after,) = evaluate(name, lab.store, BOTH)
    assert (after.settings, after.candidates) == (before.settings, before.candidates)
    assert np.array_equal(after.predictions.probabilities, before.predictions.probabilities)
    assert after.macro_f1 < before.macro_f1


@may_warn("so a fifth of train is held out")
def test_a_result_depends_on_its_seed_and_not_on_the_other_setups(tmp_path):
    store = Lab(tmp_path, make_rows(splits=("train", "train", "test"))).store
    (alone,), (reseeded,) = (evaluate("probe", store, "weak:evidence", seed=seed) for seed in (0, 1))
    beside = next(run for run in evaluate("probe", store, BOTH, "weak:evidence") if run.setup == "weak:evidence")
    assert alone.curves == beside.curves != reseeded.curves


def test_seeds_repeat_the_winner(lab):
    (run,) = evaluate("probe", lab.store, BOTH, seeds=3)
    (third,) = featurestore.probe(lab.store, BOTH, **run.settings, epochs=4, standardize=True, seed=2)
    assert run.seeds["macro_f1"][::2] == [run.macro_f1, third.macro_f1]


@pytest.mark.parametrize(("other", "note"), [("test", "no val split"), ("val", "val is scored as the test")])
@may_warn("and a fifth of train is held out", "so a fifth of train is held out")
def test_with_two_splits_part_of_train_chooses_and_all_of_it_fits(tmp_path, other, note):
    lab = Lab(tmp_path, make_rows(splits=("train", "train", other)))
    (run,) = evaluation = evaluate("knn", lab.store, BOTH)
    reference = KNeighborsClassifier(run.settings["k"]).fit(*lab.arrays(BOTH, "train"))
    assert run.predictions.predicted.tolist() == reference.predict(lab.arrays(BOTH, other)[0]).tolist()
    assert (run.protocol, run.n_train, run.n_val) == ("holdout", 100, 20)
    assert note in evaluation.notes[0]


@pytest.mark.parametrize("link", ["group", "claim"])
@may_warn("There is no test split")
def test_cross_validation_keeps_groups_and_repeated_content_whole(tmp_path, link):
    """Rows that belong together have one vector and one label, so a torn group would be scored perfectly."""
    lab = Lab(tmp_path, [row | {link: f"g{n // 5}"} for n, row in enumerate(make_rows(300, ["train"]))])
    lab.put("twins:claim", np.repeat(make_vectors(lab.rows[::5], signal=0), 5, axis=0))
    (run,) = evaluation = featurestore.knn(lab.store, "twins:claim", k=1)
    assert (run.protocol, run.n_test, run.overlap) == ("cross-validation", 300, {})
    assert run.macro_f1 < 0.6
    assert "cross-validated" in evaluation.notes[0]


def test_folds_are_stratified_and_ignore_the_order_of_the_table(tmp_path):
    rows = make_rows(splits=["train"])
    forward, backward = (Lab(tmp_path / str(step), rows[::step]).store.dataset() for step in (1, -1))
    folds = assign_folds(forward, "train", 0)
    assert folds.tolist() == assign_folds(backward, "train", 0)[::-1].tolist()
    assert all(np.bincount(folds[forward.rows("train").labels == label]).tolist() == [10] * 5 for label in LABELS)


@pytest.mark.parametrize("name", SEARCHES)
@may_warn("No labelled test row has vectors")
def test_a_feature_stored_for_train_alone_is_cross_validated_even_with_a_class_of_one_row(tmp_path, name):
    lab = Lab(tmp_path, [*make_rows(), make_rows(1)[0] | {"id": "x", "label": "rare", "claim": "x", "evidence": "y"}])
    lab.put("part:claim", lab.vectors["good:claim"], keep=lambda row: row["split"] == "train")
    (run,) = evaluate(name, lab.store, "part:claim")
    assert (run.test_split, run.n_test, run.f1["rare"]) == ("train", 91, 0)
    assert run.macro_f1 > 0.4


@may_warn(
    "Rows skipped for a missing vector or",
    "The setups have different val rows",
    "and differences use the test rows in common",
    "has no vector for",
)
def test_rows_left_out_are_counted_and_differences_use_the_rows_in_common(lab):
    lab.put("gaps:claim", lab.vectors["good:claim"], keep=lambda row: row["label"] != "no" or int(row["id"][1:]) > 60)
    evaluation = featurestore.knn(lab.store, "gaps:claim", "weak:evidence")
    gaps, weak = evaluation
    assert gaps.left_out == {"train": {"no": 12}, "val": {"no": 4}, "test": {"no": 4}}
    shared = np.isin(weak.predictions.ids, gaps.predictions.ids)
    on_shared = f1_score(weak.predictions.labels[shared], weak.predictions.predicted[shared], average="macro")
    assert (weak.n_test, weak.difference.n_paired) == (30, 26)
    assert weak.difference.macro_f1 == pytest.approx(on_shared - gaps.macro_f1)
    assert "train 12 labelled 'no'" in evaluation.notes[0]
    assert "different rows" in evaluation.notes[1]


@pytest.mark.parametrize("name", ["knn", "probe"])
@may_warn(
    "No test row is labelled",
    "Rows skipped for a missing vector or",
    "so such test rows are always missed",
    "so such val rows are always missed",
)
def test_absent_classes_and_unlabelled_rows_are_named_and_scored_as_scikit_learn_would(tmp_path, name):
    renamed = {("test", "yes"): "new", ("val", "yes"): "another", ("test", "no"): ""}
    lab = Lab(
        tmp_path, [row | {"label": renamed.get((row["split"], row["label"]), row["label"])} for row in make_rows()]
    )
    (run,) = evaluate(name, lab.store, BOTH)
    assert run.macro_f1 == pytest.approx(
        f1_score(lab.arrays(BOTH, "test")[1], run.predictions.predicted, average="macro")
    )
    for words in ("test 10 unlabelled", "Train has no row labelled 'new'", "No test row is labelled 'no' or 'yes'"):
        assert words in " ".join(run.notes)


def test_the_control_scores_chance(tmp_path):
    (run,) = featurestore.logistic(Lab(tmp_path, make_rows(900)).store, "good:claim", control=True)
    assert run.control["macro_f1"] < 0.55 < 0.7 < run.macro_f1


def test_one_line_tells_of_test_content_in_train(tmp_path, cli):
    Lab(tmp_path, [row | {"evidence": "again"} if n in (0, 4, 9) else row for n, row in enumerate(make_rows())])
    assert cli("knn").count("Test content also stands in train (evidence in 2 of 30 rows)") == 1
    assert "also stands" not in cli("knn", "good:claim")


def test_filters_and_a_bare_command_that_skips_the_stale(lab, cli):
    assert [each["setup"] for each in cli("svm", "--input", "evidence", "--json")] == ["weak:evidence"]
    assert [each["setup"] for each in cli("svm", "--model", "good", "--json")] == ["good:claim"]
    lab.store.tag("before")
    lab.add([lab.rows[0] | {"claim": "edited"}, *lab.rows[1:]])
    assert "Skipped good:claim. The train rows have changed" in cli("knn")
    assert "have changed" in cli("knn", "good:claim", fails=True)
    assert cli("knn", "good:claim@before+weak:evidence", "--json")[0]["dataset_version"] == 1
    lab.put("good:claim", lab.vectors["good:claim"])
    with pytest.raises(StaleError, match="mixes"):
        featurestore.knn(lab.store, "good:claim@before+good:claim")


def test_a_grid_is_the_papers_or_a_file_wherever_the_setup_stands(lab, cli):
    (lab.folder / "grid.toml").write_text("lr = [1e-3, 1e-2]\nhidden = 16")
    assert len(cli("probe", "--grid", "grid.toml", BOTH, "--epochs", 1, "--json")[0]["candidates"]) == 2
    (result,) = cli("probe", "--grid", BOTH, "--hidden", 8, "--epochs", 1, "--json")
    assert (result["setup"], len(result["candidates"])) == (BOTH, 60)


@pytest.mark.parametrize("name", SEARCHES)
@may_warn("so a fifth of train is held out")
def test_features_larger_than_memory_give_the_same_result(tmp_path, little_memory, name):
    store = Lab(tmp_path, make_rows(splits=("train", "train", "test"))).store
    (held,) = evaluate(name, store, BOTH)
    little_memory()
    (streamed,) = evaluate(name, store, BOTH)
    np.testing.assert_allclose(streamed.predictions.probabilities, held.predictions.probabilities, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["knn", "god:claim"], "Did you mean 'good:claim'"),
        (["knn", "good:claim", "good"], "MODEL:INPUT"),
        (["knn", "good:claim:cls"], "no view"),
        (["knn", "good:claim@nope"], "nope"),
        (["knn", "--model", "god"], "Did you mean 'good'"),
        (["knn", "good:claim", "--model", "good"], "not both"),
        (["knn", "--k", 0], "1 or more"),
        (["knn", "--store", "empty"], "dataset add"),
        (["svm", "--c", "nan"], "above 0"),
        (["probe", "--seed", -1], "--seed"),
        (["probe", "--grid", "gone.toml"], "gone.toml"),
    ],
)
def test_a_mistake_is_explained_and_saves_nothing(lab, cli, words, message):
    output = cli(*words, fails=True)
    assert message in output
    assert len(output.splitlines()) <= 2
    assert not lab.store.runs.list()


def test_knn_svm_logistic_and_audit_do_not_import_torch(lab):
    calls = "[getattr(featurestore, name)(sys.argv[1]) for name in ('knn', 'svm', 'logistic', 'audit')]"
    code = f"import sys, featurestore; {calls}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, lab.store.location]).returncode == 0


@pytest.mark.parametrize("classes", [3, 10])
def test_the_table_has_the_weakest_classes_and_the_baseline(tmp_path, cli, classes):
    Lab(tmp_path, [row | {"label": f"kind{n // 5 % classes}"} for n, row in enumerate(make_rows())])
    output, (result,) = cli("knn", "good:claim"), cli("knn", "good:claim", "--json")
    assert len(result["f1"]) == classes
    assert all(f"{f1:.3f}" in output for f1 in sorted(result["f1"].values())[:5])
    assert min(result["f1"], key=result["f1"].get) in output
    assert "majority (kind0)" in output
