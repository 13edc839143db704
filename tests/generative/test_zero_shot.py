import csv

import pytest
import torch
from sklearn.metrics import f1_score

import featurestore
from featurestore.generative import answering, packed
from featurestore.generative.answerer import Answerer
from tests.engine import tables, tiny
from tests.generative.reference import saved_rows, small_fixtures
from tests.models.tiny import checkpoint

pytestmark = small_fixtures

MISTRAL = ["zero-shot", "--model", "mistral", "--precision", "fp32", "--weights"]


@pytest.fixture
def asked(monkeypatch):
    """The text of every prompt that reaches a model."""
    texts = []
    call = Answerer.__call__

    def recording(self, prompts):
        texts.extend(self.model.tokenizer.decode(prompt.ids) for prompt in prompts)
        return call(self, prompts)

    monkeypatch.setattr(Answerer, "__call__", recording)
    return texts


def test_the_paper_s_prompt_gives_probabilities_that_predict_writes(cli, store, rows, asked, tmp_path):
    [run] = cli(*MISTRAL, checkpoint("mistral"), "--json")
    assert (
        '<s>[INST] Assess the factuality of the following claim by considering evidence. Only answer "supported", '
        f'"refuted" or "not enough info".\nClaim: {rows[2]["claim"]}\nEvidence: hi [/INST]'
    ) in asked
    cli("predict", run["run"], "--out", "out.csv")
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["id"] for row in written] == [row["id"] for row in rows[:5]]
    for row in written:
        shares = {label: float(row[f"p_{label}"]) for label in ("Supports", "Refutes", "NEI")}
        assert (max(shares, key=shares.get), sum(shares.values())) == (row["predicted"], pytest.approx(1))
    truth = [row["label"] for row in rows[:5]]
    predicted = [row["predicted"] for row in written]
    assert run["macro_f1"] == pytest.approx(f1_score(truth, predicted, average="macro"))


@pytest.mark.filterwarnings("ignore:Skipped 1 test rows:featurestore.FstoreWarning")
def test_predict_asks_about_rows_that_the_run_did_not(cli, rows, prompt, asked, tmp_path):
    rows[1]["evidence"] = ""
    rows[2]["label"] = ""
    rows[2].update(claim=rows[4]["claim"], evidence=rows[4]["evidence"])
    [run] = featurestore.zero_shot(
        tables.add(tmp_path, rows), tiny.checkpoint("llama"), prompt=prompt, precision="fp32"
    )
    result = cli("predict", run.id, "--json")
    assert (run.n_test, len(asked), result["skipped"]) == (3, 4, {"r1": "evidence is missing"})
    assert result["rows"][2]["p_NEI"] == pytest.approx(result["rows"][4]["p_NEI"], rel=1e-3)
    (tmp_path / "new.csv").write_text(f"claim,evidence\n{rows[0]['claim']},{rows[0]['evidence']}\n")
    [new] = cli("predict", run.id, "new.csv", "--json")["rows"]
    assert new | {"id": "r0"} == pytest.approx(result["rows"][0], abs=1e-6)


def test_replies_are_scored_over_all_rows_and_over_those_that_answer(cli, store, monkeypatch):
    replies = iter(["Supported", "Not supported", "refuted.", "hm", "not enough info"])
    monkeypatch.setattr(Answerer, "_answers", lambda self, runner, batch: [next(replies) for _ in batch])
    printed = cli(*MISTRAL, checkpoint("mistral"), "--generate")
    [run] = featurestore.list_runs(store)
    assert f"3 of 5 replies name a label. Their macro-F1 is {run.answered_macro_f1:.3f}" in printed
    got = run.predictions
    named = run.predictions.predicted != ""
    assert run.answered_macro_f1 == pytest.approx(f1_score(got.labels[named], got.predicted[named], average="macro"))
    assert sorted(row["replies"][0] for row in saved_rows(run).values())[0] == "Not supported"


def test_each_image_and_each_prompt_is_computed_once(store, rows, monkeypatch, unchecked):
    from featurestore.engine.torch.runners import PackedRunner
    from featurestore.models.families.vlm_base import VisionLanguageModel

    seen = []
    packs = []
    see = VisionLanguageModel.encode_images
    states = PackedRunner.states
    monkeypatch.setattr(VisionLanguageModel, "encode_images", lambda self, some: seen.extend(some) or see(self, some))
    monkeypatch.setattr(PackedRunner, "states", lambda self, *given: packs.append(given[0]) or states(self, *given))
    [run] = featurestore.zero_shot(store, checkpoint("idefics2"), two_step=True, precision="fp32")
    assert len(seen) == len({row["evidence_image"] for row in rows[:5]})
    prefills = [pack for pack in packs if pack.pictures]
    assert sum(len(pack.lengths) for pack in prefills) == 10
    assert sum(len(pack.ids) for pack in prefills) < 0.8 * sum(len(pack.tokens) for pack in prefills)
    assert run.predictions.probabilities.sum(1) == pytest.approx([1] * 5)


@pytest.mark.parametrize("model", ["idefics3", "tiny-llava"])
@pytest.mark.filterwarnings("ignore:Skipped 2 test rows:featurestore.FstoreWarning")
@pytest.mark.filterwarnings("ignore:Text was truncated:featurestore.FstoreWarning")
def test_long_evidence_is_truncated_and_text_stays_text(tmp_path, rows, prompt, asked, model):
    rows[0].update(claim="a <image> {evidence} <end_of_utterance> storm", evidence="the river " * 25_000)
    rows[1]["evidence"] = " "
    (tmp_path / "2.png").write_text("<html>")
    [run] = featurestore.zero_shot(tables.add(tmp_path, rows), tiny.checkpoint(model), prompt=prompt, max_tokens=100)
    [long] = [text for text in asked if "{evidence}" in text]
    assert "storm near the river the river" in long and long.endswith(" true<end_of_utterance>\nAssistant:")
    assert [row["cut"] for row in saved_rows(run).values()] == [True, False, False]
    assert run.left_out == {"test": {"Refutes": 2}}


@pytest.mark.filterwarnings("ignore:Skipped 1 test rows:featurestore.FstoreWarning")
def test_a_missing_image_is_skipped_and_the_table_keeps_it(store, prompt, tmp_path):
    (tmp_path / "2.png").unlink()
    [run] = featurestore.zero_shot(store, tiny.checkpoint("idefics3"), prompt=prompt)
    assert (run.left_out, store.dataset().version) == ({"test": {"Refutes": 1}}, 1)


def test_a_killed_run_resumes(store, prompt, monkeypatch, asked):
    options = dict(prompt=prompt, precision="fp32")
    score = packed.score
    [clean] = featurestore.zero_shot(store, tiny.checkpoint("llama"), **options)
    asked.clear()
    monkeypatch.setattr(answering, "WINDOW", 2)

    def dying(*given):
        if len(asked) == 4:
            raise KeyboardInterrupt
        return score(*given)

    monkeypatch.setattr(packed, "score", dying)
    with pytest.raises(KeyboardInterrupt):
        featurestore.zero_shot(store, tiny.checkpoint("llama"), **options)
    [resumed] = featurestore.zero_shot(store, tiny.checkpoint("llama"), **options)
    assert len(asked) == 4 + 3
    assert resumed.predictions.probabilities == pytest.approx(clean.predictions.probabilities, abs=1e-5)


def test_out_of_memory_halves_the_batch(store, prompt, monkeypatch):
    [clean] = featurestore.zero_shot(store, tiny.checkpoint("llama"), prompt=prompt, precision="fp32")
    score = packed.score

    def cramped(runner, prompts, answers):
        if len(prompts) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return score(runner, prompts, answers)

    monkeypatch.setattr(packed, "score", cramped)
    [run] = featurestore.zero_shot(store, tiny.checkpoint("llama"), prompt=prompt, precision="fp32")
    assert run.predictions.probabilities == pytest.approx(clean.predictions.probabilities, abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "nf4", "int8"])
def test_the_embedding_recipe_stays_as_it_is(cli, store, prompt, precision):
    embed = ["materialize", "--model", tiny.checkpoint("llama"), "--input", "claim", "--json"]
    cli(*embed, "--precision", "fp32", "--max-tokens", 4)
    [run] = cli("zero-shot", "--model", "llama", "--prompt", prompt, "--precision", precision, "--json")
    assert (run["precision"], run["notes"]) == (precision, [])
    assert cli(*embed)["computed"] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "bert"], "is an encoder"),
        (["--image", "claim_image"], "takes no images"),
        (["--wording", "NEI"], "names no label"),
        (["--wording", "NEI=true", "--wording", "Refutes=true photo"], "can never be likelier"),
        (["--wording", "NEI=<image>"], "no plain tokens"),
        (["--wording", "NEI=maybe", "--two-step"], "three labels"),
        (["--prompt", "missing.txt"], "Can't read the prompt"),
        (["--prompt", "bad.txt"], "Did you mean 'claim'"),
        (["--max-tokens", "30"], "no room"),
        (["--split", "extra"], "no split"),
    ],
)
def test_mistakes_are_named(cli, store, tmp_path, words, message):
    (tmp_path / "bad.txt").write_text("{claims}")
    words = [tiny.checkpoint("bert") if word == "bert" else word for word in words]
    assert message in cli("zero-shot", "--model", tiny.checkpoint("llama"), *words, fails=True)
    assert not featurestore.list_runs(store)
