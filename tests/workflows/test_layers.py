"""`layers` on a tiny model."""

import json

from click.testing import CliRunner

import featurestore
from featurestore.cli import main
from tests.engine.tiny import checkpoint
from tests.expected import may_warn


@may_warn("stands in train", "copies of train", "too few")
def test_every_layer_and_pooling_is_scored_once(tmp_path, store, computed):
    found = featurestore.layers(store, checkpoint("llama"), inputs="claim", precision="fp32", classifier="ridge")
    direct = featurestore.ridge(store, "llama:claim:last-l1")[0]
    by_view = {run.features[0]["view"]: run for run in found}
    assert set(by_view) == {"mean-l0", "mean-l1", "mean", "last-l0", "last-l1", "last"}
    assert (by_view["last-l1"].scores, by_view["last-l1"].interval) == (direct.scores, direct.interval)
    [line] = [line for line in str(found).splitlines() if line.startswith("1 ")]
    assert f"{direct.macro_f1:.3f} [{direct.interval[0]:.3f}, {direct.interval[1]:.3f}]" in line

    computed.clear()
    arguments = ["layers", "llama", "--input", "claim", "--classifier", "ridge", "--pooling", "mean", "--json"]
    result = CliRunner().invoke(main, [*arguments, "--store", str(tmp_path / "store")], catch_exceptions=False)
    again = json.loads(result.stdout)
    assert {run["run"] for run in again} == {run.id for view, run in by_view.items() if view.startswith("mean")}
    assert not computed
