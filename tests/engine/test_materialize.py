"""What is computed, what is reused, and what is refused."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

from featurestore import FstoreError, FstoreWarning, materialize
from featurestore.engine import encoder, plan
from featurestore.engine.torch import backend as torch_backend
from featurestore.engine.torch.runners import PackedRunner
from featurestore.models.families.vlm_base import VisionLanguageModel
from tests.engine import tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn

pytestmark = pytest.mark.slow


def embed(store, tiny="llama", **options):
    return materialize(store, checkpoint(tiny), **{"precision": "fp32"} | options)


def files(store):
    return {path: path.stat().st_mtime_ns for path in Path(store.location).rglob("*") if path.is_file()}


def test_repeated_content_is_computed_once(store, rows):
    result = embed(store, inputs="claim")
    distinct = len({row["claim"] for row in rows})
    assert (result.computed, result.reused, result.skipped) == (distinct, len(rows) - distinct, 0)


def test_an_unchanged_rerun_loads_no_model_and_writes_nothing(store):
    embed(store, "idefics3")
    before = files(store)
    script = (
        "import sys, featurestore as f; done = f.materialize(*sys.argv[1:]);"
        "print(done.computed, sorted({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, store.location, str(checkpoint("idefics3"))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "0 []"
    assert files(store) == before


def test_edits_compute_only_what_shows_them(store, rows, tmp_path):
    embed(store, "idefics3")
    rows[3]["claim"] = "a claim that nobody made before"
    tables.add(tmp_path, rows)
    result = embed(store, "idefics3")
    assert result.computed == 3
    assert {(one.feature, one.split) for one in result.features if one.new} == {
        (f"idefics3:{name}", "train") for name in ("claim", "mm_claim", "mm_text")
    }
    rows[3]["label"] = "yes"
    tables.add(tmp_path, rows)
    assert not any(feature.new for feature in embed(store, "idefics3").features)
    before = tables.vectors(store, "idefics3:mm_claim")
    tables.add(tmp_path, rows[::-1])
    assert embed(store, "idefics3").computed == 0
    assert all((vector == before[row]).all() for row, vector in tables.vectors(store, "idefics3:mm_claim").items())


def test_new_bytes_at_the_same_path_are_computed_again(store, tmp_path):
    embed(store, "vit", inputs="claim_image")
    before = tables.vectors(store, "vit:claim_image")
    Image.new("RGB", (40, 30), "red").save(tmp_path / "0.png")
    assert embed(store, "vit", inputs="claim_image").computed == 1
    after = tables.vectors(store, "vit:claim_image")
    assert {row for row in after if (after[row] != before[row]).any()} == {"r0", "r4"}


@pytest.mark.parametrize("change", [{"prompt": "say {text}"}, {"precision": "bf16"}, {"max_tokens": 5}])
def test_a_changed_recipe_is_named_computed_and_kept(store, change):
    first = embed(store, inputs="claim")
    with pytest.warns(FstoreWarning, match=next(iter(change)).replace("prompt", "template")):
        assert embed(store, inputs="claim", **change).computed == first.computed
    rerun = materialize(store, "llama", inputs="claim")
    assert not any(feature.new for feature in rerun.features)


@may_warn("The recipe of mine")
def test_changed_weights_are_computed_again_and_moved_ones_are_not(store, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(checkpoint("llama"), tmp_path / "a" / "mine")
    first = materialize(store, folder, inputs="claim")
    folder = (tmp_path / "a").rename(tmp_path / "b") / "mine"
    assert materialize(store, folder, inputs="claim").computed == 0
    weights = load_file(folder / "model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    assert materialize(store, folder, inputs="claim").computed == first.computed


def test_a_name_that_stands_for_another_model_is_refused(store):
    embed(store, inputs="claim", name="mine")
    with pytest.raises(FstoreError, match="name=NAME"):
        embed(store, "bert", inputs="claim", name="mine")
    assert [materialize(store, "mine", name="copy", inputs="claim").computed for _ in range(2)] == [0, 0]


def test_views_are_kept_and_new_splits_get_them(store):
    embed(store, inputs="claim", splits="train", pooling="last")
    result = embed(store, inputs="claim")
    assert [(one.split, one.new, set(one.views)) for one in result.features] == [
        ("train", False, {"mean", "last"}),
        ("test", True, {"mean", "last"}),
    ]


def test_a_defined_input_is_remembered(store):
    embed(store, inputs="both=evidence,claim")
    assert "llama:both" in {feature.feature for feature in embed(store).features if not feature.new}


@pytest.mark.parametrize("window", [4096, 64])
def test_each_image_is_seen_once(store, monkeypatch, unchecked, window):
    seen = []
    see = VisionLanguageModel.encode_images
    monkeypatch.setattr(
        VisionLanguageModel, "encode_images", lambda self, pictures: seen.extend(pictures) or see(self, pictures)
    )
    monkeypatch.setattr(torch_backend, "CPU_TOKENS", 40)
    monkeypatch.setattr(plan, "WINDOW", window)
    embed(store, "idefics3", inputs=["mm_claim", "mm_evidence", "claim_image"])
    assert len(seen) == len(tables.SIZES)


def test_a_shared_prefix_is_computed_once(store, batches):
    embed(store, inputs="mm_text", name="alone", max_tokens=255)
    alone = sum(len(pack.ids) for pack in batches)
    batches.clear()
    both = embed(store, inputs=["claim", "mm_text"])
    assert sum(len(pack.ids) for pack in batches) <= alone + 1 + both.computed


def test_a_bad_image_skips_its_rows_only(store, rows, tmp_path):
    (tmp_path / "1.png").write_text("<html>404</html>")
    result = embed(store, "idefics3", inputs=["mm_claim", "claim"])
    train = store.read("idefics3:mm_claim", split="train")
    assert result.skipped == 2
    assert dict(zip(train.ids, train.labels, strict=True)) == {"r2": "yes", "r3": "no", "r6": "yes", "r7": "no"}
    assert set(train.version.skipped()) == {"r1", "r5"}
    assert not any(feature.new for feature in embed(store, "idefics3", inputs="mm_claim").features)


def test_a_run_with_no_usable_row_is_an_error(store, tmp_path):
    for number in range(len(tables.SIZES)):
        (tmp_path / f"{number}.png").write_text(f"<html>{number}</html>")
    with pytest.raises(FstoreError, match="No row"):
        embed(store, "vit")


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (499, 1)])
@pytest.mark.parametrize("name", ["idefics3", "clip"])
def test_tiny_and_thin_images_embed(store, tmp_path, name, size):
    Image.new("RGB", size, "red").save(tmp_path / "0.png")
    assert embed(store, name, inputs="claim_image").skipped == 0


def test_out_of_memory_halves_the_batch(store, monkeypatch, unchecked):
    embed(store, inputs="claim")
    want = tables.vectors(store, "llama:claim")
    run = PackedRunner.launch

    def tight(self, batch, views):
        if len(batch[0].lengths) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, batch, views)

    monkeypatch.setattr(PackedRunner, "launch", tight)
    assert embed(store, inputs="claim", force=True).computed == 6
    assert all(
        tables.relative_error(got, want[row]) < 1e-5 for row, got in tables.vectors(store, "llama:claim").items()
    )


def test_nan_names_the_row_and_publishes_nothing(store, monkeypatch, unchecked):
    run = PackedRunner.launch

    def poisoned(self, batch, views):
        pending = run(self, batch, views)
        pending.result()["mean"][batch[0].lengths == 256, 3] = np.nan
        return pending

    monkeypatch.setattr(PackedRunner, "launch", poisoned)
    with pytest.raises(FstoreError, match="NaN or infinity for evidence of row 'r1' in train"):
        embed(store, inputs="evidence")
    assert store.features() == []


def test_ctrl_c_keeps_finished_work(store, cli, monkeypatch):
    monkeypatch.setattr(torch_backend, "CPU_TOKENS", 1)
    recorded = []
    record = encoder.Encoder._finish

    def interrupted(self, *arguments):
        if len(recorded) == 3:
            recorded.append("stopped")
            raise KeyboardInterrupt
        recorded.append(record(self, *arguments))
        return recorded[-1]

    monkeypatch.setattr(encoder.Encoder, "_finish", interrupted)
    command = ["materialize", "--model", checkpoint("llama"), "--input", "evidence"]
    assert "run the same command again" in cli(*command, "--precision", "fp32", fails=True)
    resumed = cli(*command, "--json")
    assert (resumed["computed"], resumed["reused"], resumed["models"][0]["precision"]) == (5, 3, "fp32")


@may_warn("is damaged or missing")
def test_a_damaged_source_is_computed_again(store, rows, tmp_path):
    embed(store, inputs="evidence")
    want = tables.vectors(store, "llama:evidence")
    next((tmp_path / "store/claims/llama/evidence/train/v1/mean").glob("c*")).unlink()
    tables.add(tmp_path, rows[:-1])
    assert embed(store, inputs="evidence").computed == 5
    got = tables.vectors(store, "llama:evidence")
    assert all(tables.relative_error(got[row], want[row]) < 1e-5 for row in got)


def test_plain_zarr_opens_what_read_gives(store, tmp_path):
    embed(store, inputs="claim")
    stored = zarr.open_array(tmp_path / "store/claims/llama/claim/train/v1/mean", mode="r")
    np.testing.assert_array_equal(stored[:], store.read("llama:claim", split="train").vectors)


def test_a_dry_run_counts_and_changes_nothing(store, rows):
    from transformers import AutoTokenizer

    before = files(store)
    result = embed(store, inputs="claim", dry_run=True)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama"))
    assert result.estimate.tokens == sum(len(tokenizer.encode(claim)) for claim in {row["claim"] for row in rows})
    assert (result.computed, result.estimate.disk_bytes) == (6, len(rows) * 64 * 4)
    assert files(store) == before


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["--input", "clam"], "Did you mean 'claim'"),
        (["--input", "claim_image"], "takes text"),
        (["--input", "mine=claim,nothing"], "nothing"),
        (["--split", "holdout"], "train, test"),
        (["--layer", "9"], "0 to 2"),
        (["--pooling", "projected"], "mean, cls, last"),
        (["--prompt", "no field"], "{text}"),
        (["--max-tokens", "9000"], "1 to 256"),
        (["--device", "cuda:7"], "fstore doctor"),
        (["--precision", "fp8", "--device", "cpu"], "--precision int8"),
        (["--as", "../out"], "name"),
        (["--weights", "./nowhere"], "no model folder"),
    ],
)
def test_mistakes_name_the_fix_and_leave_the_store_alone(store, cli, words, fix):
    before = files(store)
    output = cli("materialize", "--model", checkpoint("llama"), *words, fails=True)
    assert fix in output
    assert len(output.splitlines()) <= 2
    assert files(store) == before


def test_a_preset_refuses_another_kind_of_weights(store):
    with pytest.raises(FstoreError, match=r"is a gemma model, but .* holds a llama one"):
        materialize(store, "gemma", weights=checkpoint("llama"))


def test_an_absent_device_is_refused_even_when_all_could_be_reused(store):
    embed(store, inputs="claim")
    with pytest.raises(FstoreError, match="no device 'cuda:7'"):
        embed(store, inputs="claim", name="copy", device="cuda:7")


def test_models_and_doctor(cli):
    assert {"smolvlm", "smollm2", "siglip-base", "siglip", "minilm"} <= {one["name"] for one in cli("models", "--json")}
    checks = {check["name"]: check for check in cli("doctor", "--device", "cpu", "--json")}
    assert checks["cuda"]["works"] == torch.cuda.is_available()
    assert all(checks[name]["works"] for name in ("fp32", "bf16", "nf4", "int8", "faiss"))
    assert not checks["fp8"]["works"]
    assert "Hopper" in checks["fp8"]["detail"]


def test_a_users_preset(store, tmp_path, monkeypatch):
    entry = f"[mine]\nsource = {json.dumps(str(checkpoint('llama')))}\ntemplate = 'say {{text}}'\ninputs = ['claim']"
    (tmp_path / "presets.toml").write_text(entry)
    monkeypatch.setenv("FSTORE_PRESETS", str(tmp_path / "presets.toml"))
    assert {feature.feature for feature in materialize(store, "mine").features} == {"mine:claim"}
    assert store.read("mine:claim", split="test").version.recipe["template"] == "say {text}"
