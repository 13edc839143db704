import os

import pytest

import featurestore
from featurestore.workflows.experiments.experiment_file import read_experiment, shipped
from featurestore.workflows.experiments.kinds import KINDS
from tests.engine import tables
from tests.engine.tiny import checkpoint

pytestmark = pytest.mark.usefixtures("tiny_presets")

FILE = """
title = "Mine"
precision = "bf16"
published_notes = ["They used other rows."]

[inputs]
pair = ["evidence", "claim"]

[models.own]
source = 'SOURCE'

[[evaluate]]
kind = "knn"
k = [1, 3]
setups = [{ setup = "own:pair:cls-l1", published = { claims = 0.123, other = 0.9 } }, "smollm2:evidence"]

[[evaluate]]
kind = "probe"
classifier = "tree.py:Tree"
setups = ["own:claim"]
"""


@pytest.fixture
def file(tmp_path):
    (folder := tmp_path / "experiments").mkdir()
    (folder / "tree.py").write_text("from sklearn.tree import DecisionTreeClassifier as Tree\n")
    (folder / "mine.toml").write_text(FILE.replace("SOURCE", os.path.relpath(checkpoint("bert"), folder)))
    return folder / "mine.toml"


def test_a_rerun_does_only_what_changed(cli, tmp_path, store, rows, file):
    def ids(result):
        return {run["setup"]: run["run"] for run in result["runs"]}

    first = cli("run", file, "--out", "mine.md", "--json")
    assert {run["precision"] for run in first["runs"]} == {"bf16"}
    assert {run["setup"]: run["published"] for run in first["runs"] if run["published"]} == {"own:pair:cls-l1": 0.123}
    assert all(part in (tmp_path / "mine.md").read_text() for part in ("0.123", "They used other rows", "Tree"))

    again = cli("run", file, "--out", "mine.md", "--json")
    assert (again["computed"], ids(again)) == (0, ids(first))

    file.write_text(file.read_text().replace("[1, 3]", "5"))
    changed = ids(cli("run", file, "--out", "mine.md", "--json"))
    assert [setup for setup, run in changed.items() if run == ids(first)[setup]] == ["own:claim"]

    rows[0]["claim"] = "something else"
    tables.add(tmp_path, rows)
    assert cli("run", file, "--out", "mine.md", "--json")["computed"] == 2
    assert "0.123" in cli("run", file, "--out", "mine.md")


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("title", "titel", "Did you mean 'title'"),
        ('"Mine"', "Mine", "line 2"),
        ('"probe"', '"prob"', "[[evaluate]] 2: Unknown kind 'prob'. Did you mean 'probe'"),
        ("k = [1, 3]", 'k = "7"', "k: Expected int | array, got str"),
        ("k = [1, 3]", 'standardize = "no"', "standardize: Expected bool"),
        ("k = [1, 3]", 'metric = "cosin"', "cosine"),
        ("tree.py:Tree", "tree.py:Bush", "defines no Bush"),
        ("own:claim", "own:clam", "Did you mean 'claim'"),
        ("own:claim", "own:claim_image", "takes text"),
        ("smollm2:evidence", "smollm2:evidence:projected", "no 'projected' view"),
        ("smollm2:evidence", "smollm2:evidence:mean-large", "not a view"),
        ("smollm2:evidence", "smollm2:evidence@paper", "paper"),
        ("models.own", "models.onw", "No setup uses"),
        ("bf16", "bf17", "Unknown precision"),
        ('title = "Mine"', 'score = "acuracy"', "Did you mean 'accuracy'"),
        ("k = [1, 3]", 'device = "cpu"', "Unknown key 'device'"),
        ("0.123", "12.3", "from 0 to 1"),
    ],
)
def test_a_typo_is_an_error_before_any_work(cli, store, file, right, wrong, said):
    file.write_text(file.read_text().replace(right, wrong))
    assert said in cli("run", file, fails=True)
    assert (store.features(), store.dataset().version) == ([], 1)


def test_a_file_names_the_score_that_chooses_and_ranks(cli, store, tmp_path):
    text = 'score = "accuracy"\nevaluate = [{ kind = "knn", weights = "distance", setups = ["smollm2:claim"] }]'
    (tmp_path / "mine.toml").write_text(text)
    (run,) = cli("run", "mine.toml", "--out", "mine.md", "--json")["runs"]
    assert (run["score"], run["options"]["score"], run["options"]["weights"]) == ("accuracy", "accuracy", "distance")
    assert "Ranked by val accuracy" in (tmp_path / "mine.md").read_text()


def test_the_small_trio_runs_by_name_on_what_the_table_has(cli, tmp_path, rows):
    tables.add(tmp_path, [{name: row[name] for name in ("id", "split", "claim", "label")} for row in rows])
    result = cli("run", "small-trio", "--json")
    assert sorted(run["classifier"] for run in result["runs"]) == ["auto", "knn", "logistic", "probe"]
    assert "smollm2:claim" in (tmp_path / "small-trio-claims.html").read_text()


@pytest.mark.parametrize("name", shipped())
def test_shipped_files_name_presets_and_built_in_inputs(name, store):
    for step in read_experiment(name).steps:
        for setup, published in step.setups.items():
            in_paper = name not in ("small-trio", "table7") and step.kind is not KINDS["auto"]
            assert not in_paper or published.keys() == {"mocheg", "factify2"}
            for feature in step.kind.features(setup):
                assert feature.model in featurestore.presets()
                assert feature.input in store.dataset().inputs
