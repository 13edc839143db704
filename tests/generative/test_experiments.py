import csv

import pytest

from featurestore.workflows.experiments.experiment_file import read_experiment
from tests.engine import tables, tiny
from tests.generative.reference import small_fixtures
from tests.models.tiny import checkpoint

pytestmark = [pytest.mark.slow, small_fixtures]

MIXED = """
precision = "fp32"

[models.mine]
source = '{model}'

[[evaluate]]
kind = "zero-shot"
prompt = "prompt.txt"
setups = [{{ setup = "mine", published = {{ claims = 0.25 }} }}]

[[evaluate]]
kind = "finetune"
prompt = "prompt.txt"
max_steps = 1
setups = ["mine"]

[[evaluate]]
kind = "probe"
setups = ["mine:mm_claim"]
"""


def test_three_kinds_of_run_are_ranked_together(cli, store, prompt, tmp_path):
    (tmp_path / "mixed.toml").write_text(MIXED.format(model=tiny.checkpoint("idefics3")))
    runs = cli("run", "mixed.toml", "--json")["runs"]
    assert {run["classifier"]: run["published"] for run in runs} == {"zero-shot": 0.25, "finetune": None, "probe": None}
    assert [run["kind"] for run in runs] == [run["classifier"] for run in runs]
    assert [run["difference"]["n_paired"] for run in runs[1:]] == [5, 5]
    assert [run["run"] for run in cli("run", "mixed.toml", "--json")["runs"]] == [run["run"] for run in runs]
    cli("report", "--out", "all.csv")
    assert sum(bool(row["p_value"]) for row in csv.DictReader((tmp_path / "all.csv").read_text().splitlines())) == 2


@pytest.mark.parametrize("table", ["table1", "table2"])
def test_the_paper_s_tables_run_on_tiny_stand_ins(cli, tmp_path, rows, table):
    tables.add(tmp_path, rows[:2] + rows[5:7] + rows[10:13], name="mocheg")
    plan = read_experiment(table)
    asking = [step for step in plan.steps if step.kind.asks_models]
    assert all(step.options["generate"] for step in asking)
    names = {name for step in asking for name in step.setups}
    entries = "".join(f"\n[models.{name}]\nweights = '{checkpoint(name)}'\n" for name in names)
    text = plan.path.read_text().replace("[models.clip]", f"[models.clip]\nweights = '{tiny.checkpoint('clip')}'")
    text = text.replace('classifier = "attention"', 'classifier = "attention"\nepochs = 2')
    (tmp_path / "tiny.toml").write_text(text + entries)
    runs = cli("run", "tiny.toml", "--precision", "fp32", "--json")["runs"]
    assert len(runs) == sum(len(step.setups) for step in plan.steps)
    assert all(run["published"] for run in runs)
