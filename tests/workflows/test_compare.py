import shutil

import featurestore
from tests.engine import tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn


@may_warn(
    "Test content also stands in train",
    "The setups were chosen or scored on different",
    "so a fifth of train is held out",
    "so those are ranked on their own val",
)
def test_each_model_gets_its_native_embedding_on_any_table(cli, tmp_path, rows, tiny_presets, computed):
    plain = [dict(split=r["split"], review=r["claim"], photo=r["claim_image"], label=r["label"]) for r in rows]
    store = tables.add(tmp_path, plain)
    models = ("smolvlm", "siglip-base", checkpoint("sentence-cls"), checkpoint("vit"))
    runs = cli("compare", *models, "--precision", "fp32", "--json")
    assert {run["setup"]: [feature["view"] for feature in run["features"]] for run in runs} == {
        "smolvlm:review": ["mean"],
        "smolvlm:photo": ["mean"],
        "smolvlm:mm_all": ["mean"],
        "siglip-base:review:projected": ["projected"],
        "siglip-base:photo:projected": ["projected"],
        "siglip-base:review:projected+siglip-base:photo:projected": ["projected"] * 2,
        "siglip-base:review:projected~siglip-base:photo:projected"
        "+siglip-base:review:projected+siglip-base:photo:projected": ["projected"] * 2,
        "sentence-cls:review": ["sentence"],
        "vit:photo": ["mean"],
        "sentence-cls:review+vit:photo": ["sentence", "mean"],
    }
    scores = [run["val_macro_f1"] for run in runs]
    assert scores == sorted(scores, reverse=True)
    computed.clear()
    assert [run.id for run in featurestore.compare(store, *models)] == [run["run"] for run in runs]
    assert not computed


@may_warn(
    "Rows that share a value of",
    "Test content also stands in train",
    "The setups were chosen or scored on different",
    "so a fifth of train is held out",
    "so those are ranked on their own val",
)
def test_claims_use_their_own_mixed_inputs(store, tiny_presets):
    assert "smolvlm:mm_claim+smolvlm:mm_evidence" in [run.setup for run in featurestore.compare(store, "smolvlm")]
    assert store.dataset().version == 1


def test_a_model_that_fits_no_column_stops_all_work(cli, store, tiny_presets):
    assert "takes image" in cli("compare", "smollm2", checkpoint("vit"), "--column", "claim", fails=True)
    assert not store.features()


@may_warn("Test content also stands in train")
def test_folders_that_share_a_name_are_told_apart(store, tmp_path):
    a, b, c = (
        shutil.copytree(checkpoint(tiny), tmp_path / tiny / "best") for tiny in ("bert", "llama", "sentence-cls")
    )

    def names(*models):
        return {run.setup for run in featurestore.compare(store, *models, columns=["claim"], precision="fp32")}

    assert names(a, b) == {"bert-best:claim", "llama-best:claim"}
    assert names(c) == {"best:claim"}
    assert names(c, a) == {"best:claim", "bert-best:claim"}
    assert names(shutil.copytree(a, tmp_path / "later" / "best")) == {"later-best:claim"}


@may_warn("Test content also stands in train", "The setups were chosen or scored on different")
def test_a_prompt_is_compared_under_a_name_of_its_own(cli, store):
    options = ("--column", "claim", "--precision", "fp32", "--json")
    [plain] = cli("compare", checkpoint("llama"), *options)
    [prompted] = cli("compare", checkpoint("llama"), "--prompt", "{evidence}, so {claim}", *options)
    assert store.read(prompted["setup"]).version.recipe["template"] == "{evidence}, so {claim}"
    assert store.read(plain["setup"]).version.recipe["template"] == "{text}"
