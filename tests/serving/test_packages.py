"""Packages give their runs' own answers, wherever they are moved."""

import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import msgspec
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, normalizers

import featurestore
from featurestore import DamagedError, FstoreWarning, InputError, ModelError
from featurestore.engine.onnx.standalone import steps
from featurestore.serving.packages.manifest import read_manifest
from tests.engine import tiny
from tests.expected import may_warn
from tests.serving import shop

pytestmark = [pytest.mark.slow, may_warn("Text was truncated", "folds hold the rows")]

RUNS = {
    "text": ("logistic", "words:claim", {}),
    "image": ("svm", "eyes:photo", {}),
    "pair": ("logistic", "words:claim~words:evidence+table:shop", {}),
    "multilabel": ("logistic", "words:claim", {"target": "tags"}),
    "regression": ("ridge", "words:claim", {"target": "price"}),
    "neighbours": ("knn", "words:claim+eyes:photo", {}),
    "folds": ("ridge", "words:claim", {"cv": 3}),
}
ELSEWHERE = """
import json, sys
import featurestore

answers = {}
for name, rows in json.load(sys.stdin).items():
    result = featurestore.load(name).predict(rows)
    answers[name] = [result.predicted.tolist(), None if result.probabilities is None else result.probabilities.tolist()]
    answers.setdefault("first imports", list(sys.modules))
json.dump(answers | {"imports": list(sys.modules)}, sys.stdout)
"""
COMMANDS = """
import json, sys
from click.testing import CliRunner
from featurestore.cli import main

results = [CliRunner().invoke(main, words, catch_exceptions=False) for words in json.load(sys.stdin)]
json.dump([*(json.loads(result.stdout) for result in results), list(sys.modules)], sys.stdout)
"""


@pytest.fixture(scope="module")
def runs(store, home):
    """Each run, once it has been packaged into the folder of its name."""
    made = {name: getattr(featurestore, kind)(store, setup, **more)[0] for name, (kind, setup, more) in RUNS.items()}
    made["auto"] = featurestore.auto(store, features=["words:claim", "eyes:photo"])[0]
    for name, run in made.items():
        featurestore.package(store, run, home / "packages" / name)
    return made


@pytest.fixture
def copy(runs, home, tmp_path):
    return shutil.copytree(home / "packages" / "text", tmp_path / "text")


def test_moved_packages_give_their_runs_answers_with_no_cache_hub_or_torch(runs, rows, home, tmp_path):
    moved = shutil.copytree(home / "packages", tmp_path / "moved")
    scored = {name: run for name, run in runs.items() if name != "folds"}
    empty = {"FSTORE_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", ELSEWHERE],
        input=json.dumps({name: shop.scored_rows(rows, run) for name, run in scored.items()}),
        cwd=moved,
        env=os.environ | empty,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout)
    for name, run in scored.items():
        shop.assert_same_answers(*answers[name], run)
    assert not {"torch", "transformers"} & set(answers["imports"])
    assert not {"sklearn", "scipy", "pyarrow", "zarr", "PIL", "featurestore.store"} & set(answers["first imports"])


def test_a_package_holds_no_pickle_text_or_path_and_no_layer_past_its_view(runs, home):
    for file in filter(lambda path: path.is_file(), (home / "packages").rglob("*")):
        assert file.suffix in (".json", ".md", ".npz", ".onnx", ".data")
        for unwanted in (shop.SECRET, str(home), str(tiny.HOME.name), "site-packages"):
            assert unwanted.encode() not in file.read_bytes(), file
        if file.suffix == ".npz":
            assert all(array.dtype.kind in "biuf" for array in np.load(file, allow_pickle=False).values())
    graph = onnx.load(home / "packages/text/encoders/words/text/model.onnx").graph
    assert [node.op_type for node in graph.node].count("Softmax") == 1  # of the model's two layers


def test_the_card_says_when_train_vectors_are_inside(runs, home):
    for name, run in runs.items():
        arrays = np.load(home / "packages" / name / "classifier.npz").values()
        has_rows = any(each.ndim == 2 and len(each) == run.n_train and each.shape[1] >= 32 for each in arrays)
        card = (home / "packages" / name / "README.md").read_text()
        assert (f"the vectors of {run.n_train} train rows" in card) == has_rows, name
        assert ("Mean change" in card) == (run.task == "regression")


def test_load_and_serve_name_the_rows_that_lacked_a_cell(rows, tmp_path):
    store = featurestore.open(tmp_path / "store")
    halves = np.random.default_rng(0).normal(size=(len(rows), 2))
    sums = [row | {"label": str(each.sum())} for row, each in zip(rows, halves, strict=True)]
    store.add_dataset("sums", sums, text=["claim", "evidence"])
    for place, name in enumerate(("mine:claim", "mine:evidence")):
        vectors = halves[:, [place] * (place + 2)].astype(np.float32)
        store.import_vectors(name, vectors, ids=[row["id"] for row in rows])
    folder = featurestore.package(store, featurestore.auto(store)[0], tmp_path / "sums").folder
    given = [rows[0] | {"mine:claim": [1, 1], "mine:evidence": cell} for cell in ([1, 1, 1], None)]
    with pytest.warns(FstoreWarning, match="1 of 2 rows lack some feature"):
        result = featurestore.load(folder).predict(given)
    assert result.to_json()["partial"] == {"1": "mine:evidence is empty"}
    with featurestore.serve(folder, port=0, wait=False) as server:
        reply = httpx.post(f"{server.url}/predict", json={"rows": given}, trust_env=False).json()
    assert reply["partial"] == result.partial


@pytest.mark.parametrize("name", ["text", "multilabel", "regression"])
def test_the_cards_program_without_fstore_gives_the_runs_answers(runs, rows, home, name, monkeypatch):
    monkeypatch.chdir(home / "packages" / name)
    card = (home / "packages" / name / "README.md").read_text()
    assert f"{runs[name].test_score:.3f}" in card
    program = re.findall(r"```python\n(.*?)```", card, re.DOTALL)[-1]
    assert "featurestore" not in program
    printed = []
    for row in shop.scored_rows(rows, runs[name])[:4]:  # the first is truncated
        exec(program.replace('"some text"', repr(row["claim"])), {"print": printed.append})
    wanted = runs[name].target.values(runs[name].predictions.predicted[:4]).tolist()
    assert printed == (pytest.approx(wanted, abs=1e-3) if name == "regression" else wanted)


def test_damage_and_a_later_format_are_refused(copy):
    manifest = copy / "package.json"
    whole = manifest.read_text()
    for edited, error, words in [
        (whole.replace('"blue"', '"green"'), DamagedError, "package.json differs"),
        (whole[:100], DamagedError, "not as fstore writes it"),
        (whole.replace('"format": 1', '"format": 2'), InputError, "Upgrade fstore"),
    ]:
        manifest.write_text(edited)
        with pytest.raises(error, match=words):
            featurestore.load(copy)
    manifest.write_text(whole)
    weights = copy / "encoders/words/text/model.onnx.data"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(DamagedError, match=r"model\.onnx\.data differs"):
        featurestore.load(copy)


def test_a_loaded_package_outlives_a_write_to_its_files(runs, rows, copy):
    model = featurestore.load(copy)
    weights = copy / "encoders/words/text/model.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    result = model.predict({"claim": [row["claim"] for row in shop.scored_rows(rows, runs["text"])]})
    shop.assert_same_answers(result.predicted, result.probabilities, runs["text"])


def test_loading_finds_a_library_that_tokenizes_otherwise(copy):
    file = copy / "encoders/words/text/tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(file))
    read_manifest(copy).sealed(copy).write(copy)
    with pytest.raises(ModelError, match="fails its self-check"):
        featurestore.load(copy)


def test_a_package_that_disagrees_is_not_kept_and_the_old_one_stays(store, runs, copy, monkeypatch):
    before = shop.files(copy.parent)
    steps_of = steps._text_steps
    unprompted = lambda *given: msgspec.structs.replace(steps_of(*given), template="{text}")  # noqa: E731
    monkeypatch.setattr(steps, "_text_steps", unprompted)
    with pytest.raises(ModelError, match="disagrees with the run"):
        featurestore.package(store, runs["text"], copy)
    assert shop.files(copy.parent) == before


def test_with_a_cached_export_search_and_predict_import_no_torch(store, runs, rows, tmp_path):
    texts = ["red red never seen", "blue " * 300, "old </s> and new"]
    (tmp_path / "new.csv").write_text("claim\n" + "\n".join(f"{text} in a table" for text in texts))
    copied = shutil.copytree(store.location, tmp_path / "store")
    commands = [
        ["search", "words:claim", "--text", texts[0]],
        ["predict", runs["text"].id, "--text", texts[1]],
        ["predict", runs["text"].id, str(tmp_path / "new.csv")],
    ]
    words = [[*command, "--store", str(copied), "--json"] for command in commands]
    done = subprocess.run([sys.executable, "-c", COMMANDS], input=json.dumps(words), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    hits, given, table, imports = json.loads(done.stdout)
    assert not {"torch", "transformers"} & set(imports)

    encoder = featurestore.Encoder.from_feature(store, "words:claim", backend="torch")
    vectors = encoder.encode([texts[0], texts[1], *(f"{text} in a table" for text in texts)])
    far = np.sort(np.linalg.norm(store.read("words:claim").vectors - vectors[0], axis=1))
    np.testing.assert_allclose([hit["distance"] for hit in hits], far[:10], atol=1e-4)
    wanted = featurestore.SavedClassifier(store, runs["text"])(vectors[1:])
    shares = [[row[f"p_{name}"] for name in given["classes"]] for row in (*given["rows"], *table["rows"])]
    np.testing.assert_allclose(shares, wanted, atol=1e-3)


def test_only_a_package_is_replaced(store, runs, copy):
    assert featurestore.package(store, runs["regression"], copy).version == featurestore.load(copy).version
    assert featurestore.load(copy).task == "regression"
    (copy / "Dockerfile").write_text("mine")
    with pytest.raises(InputError, match="would delete Dockerfile"):
        featurestore.package(store, runs["text"], copy)
    with pytest.raises(InputError, match="is no package"):
        featurestore.package(store, runs["text"], copy.parent)


@pytest.mark.filterwarnings("ignore:In int8:featurestore.FstoreWarning")
def test_int8_is_scored_on_val(store, runs, cli):
    made = cli("package", runs["text"].id, "--out", "small", "--precision", "int8", "--store", store.location, "--json")
    assert made["encoders"] == {"words": "ONNX in int8"}
    assert made["replays"]["val"]["rows"] == 18
    assert made["replays"]["val"]["run_score"] == pytest.approx(runs["text"].val_score)
    assert 0 < made["replays"]["test"]["gap"] < 0.1


def test_a_model_with_no_graph_is_copied_without_pickles(rows, home, tmp_path):
    source = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "llama")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    store = featurestore.open(tmp_path / "store")
    store.add_dataset("shop", rows, label="label", text="claim", image="")
    featurestore.materialize(store, source, precision="fp32", views="mean-l1")
    [run] = featurestore.logistic(store, "llama:claim")
    made = featurestore.package(store, run, tmp_path / "made")
    assert made.encoders == {"llama": "torch in fp32, from a copy of its files"}
    shutil.rmtree(source)
    moved = made.folder.rename(tmp_path / "moved")
    assert not list(moved.rglob("*.bin"))
    assert str(tmp_path) not in (moved / "package.json").read_text()
    result = featurestore.load(moved).predict(shop.scored_rows(rows, run))
    shop.assert_same_answers(result.predicted, result.probabilities, run)


@pytest.mark.parametrize(
    ("name", "prompt", "is_equal"),
    [
        ("tiny-siglip", None, True),
        ("roberta", "{claim} said {evidence}", True),
        ("bert", "{text} </s> so", False),  # a row that spells a control token then needs transformers
    ],
)
def test_a_bare_tokenizer_is_taken_only_if_it_equals_the_engines(name, prompt, is_equal, tmp_path):
    model = tiny.opened(name, prompt=prompt)
    contents = [("the river", "a bridge")]
    if is_equal:
        assert steps._text_steps(model, contents, tmp_path).max_tokens == model.recipe.max_tokens
    else:
        with pytest.raises(ModelError, match="other tokens"):
            steps._text_steps(model, contents, tmp_path)


def test_bare_pixels_are_taken_only_if_they_equal_the_processors(monkeypatch):
    import transformers

    model = tiny.opened("vit")
    assert steps._image_steps(model, []).size == (32, 32)
    monkeypatch.setattr(model, "image_processor", transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}))
    assert steps._image_steps(model, []).crop == (32, 32)
    monkeypatch.setattr(model, "image_processor", transformers.MobileViTImageProcessorPil())  # it swaps the channels
    with pytest.raises(ModelError, match="does more than"):
        steps._image_steps(model, [])


def test_predict_takes_a_package_texts_and_images(store, runs, rows, home, cli, tmp_path):
    packages = home / "packages"
    [first, second, *_] = shop.scored_rows(rows, runs["text"])

    def labels(*words):
        return [row["predicted"] for row in cli("predict", *words, "--json")["rows"]]

    def wanted(name):
        return runs[name].predictions.predicted.tolist()

    texts = ["--text", first["claim"], "--text", second["claim"]]
    assert labels(packages / "text", *texts) == wanted("text")[:2]
    assert labels(runs["text"].id, "--store", store.location, *texts) == wanted("text")[:2]
    assert labels(packages / "neighbours", *texts[:2], "--image", first["photo"]) == wanted("neighbours")[:1]
    named = [word for column in ("shop", "evidence", "claim") for word in ("--text", f"{column}={first[column]}")]
    assert labels(packages / "pair", *named) == wanted("pair")[:1]
    assert "claim=" in cli("predict", packages / "pair", *texts, fails=True)
    assert "--text" in cli("predict", packages / "text", fails=True)

    lines = [f"{row['id']},{row['claim']},{row['photo']}" for row in shop.scored_rows(rows, runs["neighbours"])]
    (tmp_path / "new.csv").write_text("\n".join(["id,Claim,photo", *lines, "blank,,"]))
    with pytest.warns(FstoreWarning, match="'blank': claim is empty"):
        result = featurestore.predict(None, packages / "neighbours", "new.csv", out="labels.csv")
    assert result.ids.tolist() == [*runs["neighbours"].predictions.ids, "blank"]
    assert result.predicted.tolist() == [*wanted("neighbours"), ""]
    assert not (tmp_path / "store").exists()
