"""The main score chooses on val, ranks, is tested and shows in tables, whichever it is."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import featurestore
from featurestore.errors import InputError
from featurestore.scores.catalog import SCORES
from featurestore.scores.metrics import log_losses
from featurestore.scores.score import Mean, MeanScore
from tests.probes.stores import Lab, make_rows
from tests.reports.stores import guess

RELEASED_STORE = Path(__file__).parents[1] / "store/fixtures/format-1"
LOG_LOSS = MeanScore(
    name="surprise",
    title="mean surprise",
    measure=Mean(lambda answers: log_losses(answers.truth, answers.probabilities)),
    limits=(0, np.inf),
    higher_is_better=False,
    needs_probabilities=True,
)


def test_accuracy_and_macro_f1_choose_differently_where_a_class_is_rare(tmp_path, cli):
    labels = np.random.default_rng(0).choice(["common", "rare"], 600, p=[0.85, 0.15])
    lab = Lab(tmp_path, [row | {"label": label} for row, label in zip(make_rows(600), labels, strict=True)])
    (by_f1,) = featurestore.knn(lab.store, "weak:evidence", k=[1, 51], reuse=True)
    (run,) = featurestore.knn(lab.store, "weak:evidence", k=[1, 51], reuse=True, score="accuracy")
    assert (by_f1.settings["k"], run.settings["k"]) == (1, 51)
    assert run.val_score == np.mean(lab.arrays("weak:evidence", "val")[1] == "common")
    assert run.interval[0] > run.macro_f1

    first, second = cli("svm", "--score", "accuracy", "--json")
    assert (first["score"], first["scores"]["accuracy"]) == ("accuracy", first["accuracy"])
    assert second["difference"]["accuracy"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert "Did you mean 'accuracy'" in cli("svm", "--score", "acuracy", fails=True)


@pytest.mark.parametrize("evaluator", ["logistic", pytest.param("probe", marks=pytest.mark.slow)])
def test_a_score_of_probabilities_needs_only_its_entry_in_the_catalog(lab, tmp_path, monkeypatch, evaluator):
    monkeypatch.setitem(SCORES, LOG_LOSS.name, LOG_LOSS)
    options = {"lr": [1e-5, 1e-2], "epochs": 3, "seeds": 2} if evaluator == "probe" else {}
    results = getattr(featurestore, evaluator)(lab.store, score="surprise", control=True, **options)
    best, worse = results
    assert best.val_score == min(each["val_surprise"] for each in best.candidates) < worse.val_score
    probabilities = best.predictions.probabilities.astype(np.float32)
    assert best.test_score == pytest.approx(metrics.log_loss(best.predictions.labels, probabilities), rel=1e-5)
    assert best.interval[0] < best.test_score < best.interval[1]
    assert worse.difference.value == pytest.approx(worse.test_score - best.test_score)
    assert worse.difference.p_value < 0.05
    for suffix in ("md", "tex", "html"):
        text = featurestore.report(lab.store, out=tmp_path / f"report.{suffix}").read_text()
        assert "mean surprise" in text and f"{best.test_score:.3f}" in text and "val macro-F1" not in text
    assert "<b>beats</b> run 2" in text
    with featurestore.report(lab.store, out=tmp_path / "report.csv").open() as file:
        assert float(next(csv.DictReader(file))["surprise_low"]) == best.interval[0]
    with pytest.raises(InputError, match="no probabilities"):
        featurestore.rank([guess(lab.store, "replies")], score="surprise")


def test_saved_runs_rank_by_another_score(lab):
    ids = [run.id for run in featurestore.knn(lab.store)]
    ranked = featurestore.rank(ids, score="accuracy", store=lab.store)
    for run, expected in zip(ranked, featurestore.knn(lab.store, score="accuracy"), strict=True):
        assert (run.val_score, run.test_score) == (expected.val_score, expected.accuracy)
        assert run.interval == expected.interval
    assert ranked.notes == ["Some runs chose their settings by another score than accuracy."]
    assert featurestore.rank(featurestore.list_runs(lab.store))[0].score == "macro_f1"


def test_a_released_run_knows_its_kind_and_keeps_its_keys(tmp_path):
    store = featurestore.open(shutil.copytree(RELEASED_STORE, tmp_path / "store"))
    run = featurestore.list_runs(store)[0]
    record = store.runs.load(run.id)
    assert run.kind == record["classifier"]
    assert run.to_json().items() >= {name: value for name, value in record.items() if name != "id"}.items()
    assert featurestore.rank([run], score="accuracy")[0].test_score == record["accuracy"]
