import io

import numpy as np
import pytest
from sklearn.metrics import f1_score

import featurestore
from featurestore.errors import DamagedError, StorageError
from featurestore.evaluation.runs.ranking import rank
from featurestore.evaluation.runs.run import list_runs, load_run
from featurestore.evaluation.runs.saved_classifier import SavedClassifier
from featurestore.evaluation.runs.saving import save_predictions
from tests.expected import may_warn
from tests.probes.stores import Lab, make_rows

BOTH = "good:claim+weak:evidence"


def ready_made(lab, predicted=None, **facts):
    rows = lab.store.dataset().rows("test")
    predicted = rows.labels if predicted is None else predicted
    facts = {"setup": "oracle", "classifier": "zero-shot", "split": "test"} | facts
    return save_predictions(lab.store, lab.store.dataset(), ids=rows.ids[::-1], predicted=predicted[::-1], **facts)


@pytest.mark.parametrize("name", ["knn", "svm", "logistic", "probe"])
@may_warn("rows outside the table lose theirs", "so a fifth of train is held out")
@pytest.mark.slow
def test_a_saved_run_predicts_the_same_after_the_table_and_the_vectors_moved_on(tmp_path, name):
    lab = Lab(tmp_path, make_rows(splits=("train", "train", "test")))
    (run,) = getattr(featurestore, name)(lab.store, BOTH, standardize=True)
    parts = [lab.arrays(feature, "test")[0] for feature in BOTH.split("+")]
    lab.add([row | {"label": "no"} for row in lab.rows[:100]])
    lab.put("good:claim", -lab.vectors["good:claim"])
    lab.store.gc()
    again = SavedClassifier(lab.store.location, load_run(lab.store.location, run.id))(*parts)
    np.testing.assert_allclose(again, run.predictions.probabilities, atol=1e-6)


def test_a_run_is_reused_until_its_options_labels_or_vectors_change(lab):
    def run(**options):
        return featurestore.knn(lab.store, "good:claim", reuse=True, **options)[0].id

    ids = [run(), run(), run(k=3), run(control=True)]
    lab.add([lab.rows[0] | {"label": "yes"}, *lab.rows[1:]])
    ids += [run(), run()]
    lab.put("good:claim", lab.vectors["good:claim"] + 1)
    ids += [run()]
    assert [ids.index(each) for each in ids] == [0, 0, 2, 3, 4, 4, 6]
    assert len(list_runs(lab.store)) == 5


def test_a_row_with_no_answer_is_a_miss(lab):
    labels = lab.store.dataset().rows("test").labels
    predicted = np.where(np.arange(30) < 6, "", labels)
    run = ready_made(lab, predicted)
    assert run.macro_f1 == pytest.approx(f1_score(labels, predicted, labels=np.unique(labels), average="macro"))
    assert (run.n_test, run.n_answered, run.answered_macro_f1) == (30, 24, 1)


def test_runs_of_any_kind_rank_on_val_with_corrected_p_values(lab):
    evaluation = rank([ready_made(lab, precision="nf4"), *featurestore.svm(lab.store)])
    assert [run.setup for run in evaluation] == ["good:claim", "weak:evidence", "oracle"]
    smaller = min((run.difference for run in evaluation[1:]), key=lambda gap: gap.uncorrected_p_value)
    assert smaller.p_value == pytest.approx(2 * smaller.uncorrected_p_value)
    assert evaluation[2].difference.macro_f1 == pytest.approx(1 - evaluation[0].macro_f1)
    assert evaluation.notes == ["The setups differ in precision (imported, nf4), which may explain a gap."]
    assert "zero-shot" in str(evaluation)


@may_warn("The run is not")
def test_a_store_that_refuses_the_run_still_gives_the_scores(lab, monkeypatch):
    def refuse(*arguments, **options):
        raise StorageError("It is read-only.")

    monkeypatch.setattr(lab.store.runs, "save", refuse)
    evaluation = featurestore.knn(lab.store)
    assert [run.id for run in evaluation] == [None, None]
    assert evaluation[1].difference.n_paired == 30
    assert evaluation.notes == ["The run is not saved: It is read-only."]


def test_python_objects_in_a_run_are_never_loaded(lab):
    np.savez(file := io.BytesIO(), weight=np.array([{}], object))
    with pytest.raises(DamagedError, match="no plain arrays"):
        ready_made(lab, files={"weights.npz": file.getvalue()}).arrays("weights.npz")
