"""Numbers, sets and many classes, from the command line to the screen and to files."""

import csv
import json

import numpy as np
import pytest

import featurestore
from featurestore.errors import FstoreWarning, InputError
from tests.engine import tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn
from tests.probes.stores import Lab, TaskLab, make_rows, make_vectors

SETUP = "good:claim"


@pytest.fixture
def tasks(tmp_path):
    return TaskLab(tmp_path)


def test_predict_gives_numbers_on_screen_as_json_and_as_csv(tasks, cli, tmp_path):
    (found,) = cli("ridge", SETUP, "--target", "amount", "--json")
    run = featurestore.load_run(tasks.store, found["run"])
    expected = run.predictions.predicted.astype(float)
    np.testing.assert_allclose(featurestore.predict(tasks.store, run).predicted, expected)
    assert cli("predict", run.id, "--json")["rows"][0] == {"id": "r4", "predicted": pytest.approx(expected[0])}
    assert cli("predict", run.id).splitlines()[2].split()[:3] == ["r4", "claim", "4"]
    assert "They run from" in cli("predict", run.id, "--out", "out.csv")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, usecols=1), expected)
    frame = run.to_pandas()
    assert list(frame) == ["id", "label", "predicted"]
    assert frame["label"].corr(frame["predicted"]) == pytest.approx(run.scores["pearson"])


def test_predict_gives_sets_on_screen_as_json_and_as_csv(tasks, cli, tmp_path):
    (run,) = featurestore.logistic(tasks.store, SETUP, target="tags", c=1)
    expected = list(map(json.loads, run.predictions.predicted))
    assert [] in expected
    assert featurestore.predict(tasks.store, run).to_pandas()["predicted"].tolist() == expected
    assert [row["predicted"] for row in cli("predict", run.id, "--json")["rows"]] == expected
    assert ", ".join(max(expected[:20], key=len)) in cli("predict", run.id)
    cli("predict", run.id, "--out", "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert [json.loads(row["predicted"]) for row in csv.DictReader(file)] == expected
    rows = featurestore.torch_dataset(tasks.store, SETUP, "test", target="tags")
    assert np.array_equal(rows.targets, tasks.arrays("tags", "test")[1])


def test_many_classes_take_few_short_lines(tmp_path, cli):
    rows = [row | {"label": f"<b>{n // 5 % 40}"} for n, row in enumerate(make_rows(600))]
    lab = Lab(tmp_path, rows)
    evaluation = featurestore.ridge(lab.store, SETUP, alpha=10)
    (run,) = evaluation
    frame = run.to_pandas()
    mistakes = frame[frame["label"] != frame["predicted"]].value_counts(["label", "predicted"])
    lines = cli("ridge", SETUP, "--alpha", 10).splitlines()
    assert len(lines) < 32
    weakest, confused = (
        next(n for n, line in enumerate(lines) if word in line) + 2 for word in ("weakest", "confused")
    )
    assert run.f1[lines[weakest].split()[0]] == min(run.f1.values())
    assert mistakes[tuple(lines[confused].split()[:2])] == mistakes.max()
    shown = cli("predict", run.id).splitlines()
    assert max(map(len, shown)) < 100
    assert shown[2].split()[-2:] == [run.predictions.predicted[0], f"{run.predictions.probabilities[0].max():.3f}"]
    page = evaluation._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert evaluation.to_pandas().loc[0, ["run", "auroc"]].tolist() == [run.id, run.scores["auroc"]]


@may_warn("The task was")
def test_an_error_in_tiny_units_keeps_three_digits(tmp_path):
    lab = Lab(tmp_path)
    lab.add([row | {"label": f"{(n % 37 + 0.5) / 1e6:.7f}"} for n, row in enumerate(lab.rows)])
    evaluation = featurestore.ridge(lab.store, SETUP, score="rmse")
    assert repr(evaluation).count(f"{evaluation[0].test_score:.7f}") >= 2


@may_warn("3 rows changed split")
def test_rows_that_moved_out_of_train_are_not_answered_as_test(tmp_path):
    lab = Lab(tmp_path)
    (run,) = featurestore.ridge(lab.store, SETUP)
    moved = {"r0": "test", "r3": "test", "r4": "train"}
    lab.add([row | {"split": moved.get(row["id"], row["split"])} for row in lab.rows])
    lab.put(SETUP, make_vectors(lab.rows))
    with pytest.warns(FstoreWarning, match="'r0': it stood in train"):
        result = featurestore.predict(lab.store, run)
    assert result.ids[result.predicted == ""].tolist() == sorted(result.skipped) == ["r0", "r3"]
    assert np.isnan(result.probabilities[:2]).all()


def test_an_experiment_file_names_its_target_and_score(tasks, tmp_path):
    file = tmp_path / "amounts.toml"
    steps = 'evaluate = [{ kind = "knn" }, { kind = "ridge", alpha = [1, 10] }]\n'
    setups = 'setups = [{ setup = "good:claim", published = { news = 30.5 } }]\n'
    file.write_text(f'target = "amount"\nscore = "rmse"\n{setups}{steps}')
    frame = featurestore.run(tasks.store, file, out=tmp_path / "out.md").to_pandas()
    assert frame["classifier"].tolist() == ["ridge", "knn"]
    assert frame["rmse"].is_monotonic_increasing
    assert frame["published"].tolist() == [30.5, 30.5]
    file.write_text(setups.replace("30.5", "0.5") + steps.replace("alpha = [1, 10]", 'target = "amount"'))
    with pytest.raises(InputError, match="a file of its own"):
        featurestore.run(tasks.store, file)


@may_warn("The test has", "Test content also")
def test_compare_fits_ridge_on_numbers_and_generative_models_refuse_them(tmp_path, rows):
    store = tables.add(tmp_path, [row | {"label": n * 7 % 11 + 0.5} for n, row in enumerate(rows)])
    model = checkpoint("llama")
    runs = featurestore.compare(store, model, columns=["claim", "evidence"])
    assert {(run.classifier, run.score, "~" in run.setup) for run in runs} == {
        ("ridge", "spearman", pair) for pair in (True, False)
    }
    for ask in (featurestore.zero_shot, featurestore.finetune):
        with pytest.raises(InputError, match="are numbers"):
            ask(store, model)
