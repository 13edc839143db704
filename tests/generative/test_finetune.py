import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.metrics import f1_score

import featurestore
from featurestore.engine.rows.prepare import threads
from featurestore.errors import InputError
from featurestore.generative import training
from featurestore.generative.chat import Chat
from featurestore.generative.losses import Example, answer_losses
from featurestore.generative.task import make_task
from tests.engine import tables, tiny
from tests.generative.reference import REFERENCES, WORDINGS, saved_rows, shown, small_fixtures
from tests.models.tiny import CPU, checkpoint

pytestmark = [pytest.mark.slow, small_fixtures]

QUICK = dict(lr=1e-2, max_steps=4, validations=2, accumulation=1, wordings=WORDINGS)


@pytest.mark.parametrize("name", ["mistral", "gpt2", "idefics3", "paligemma", "qwen2.5-vl", "llava", "unpacked"])
def test_the_loss_is_on_the_answer_alone(store, rows, prompt, tmp_path, name):
    plain = REFERENCES[name]()
    task = make_task(store, plain.folder, dict(prompt=prompt, wordings=WORDINGS, precision="fp32"), "evidence_image", 0)
    with threads(1) as decoding:
        chat = Chat(task, decoding)
        training.with_new_adapter(chat, SimpleNamespace(rank=16, alpha=16, dropout=0.05), CPU).eval()
        examples = [Example(made, answer[:-1]) for made, answer in training.examples(chat, "test", [0, 1, 2])]
    want = [
        -plain.likelihood(*shown(tmp_path, row), WORDINGS[row["label"]]) / len(example.answer)
        for row, example in zip(rows, examples, strict=False)
    ]
    assert answer_losses(chat.model, examples).tolist() == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 400, 10_000])
def test_validation_loss_counts_each_row_alike(store, prompt, tmp_path, monkeypatch, batch_tokens):
    monkeypatch.setattr(training, "VALIDATION_TOKENS", batch_tokens)
    plain = REFERENCES["mistral"]()
    options = QUICK | dict(max_steps=1, precision="fp32")
    [run] = featurestore.finetune(store, plain.folder, prompt=prompt, out=tmp_path / "a", **options)
    task = make_task(store, plain.folder, dict(prompt=prompt, wordings=WORDINGS, precision="fp32"), "claim_image", 0)
    with threads(1) as decoding:
        chat = Chat(task, decoding)
        examples = training.examples(chat, "val", task.rows("val")[0].tolist())
    network = transformers.AutoModelForCausalLM.from_pretrained(plain.folder, dtype=torch.float32)
    want = []
    for made, answer in examples:
        ids, labels = (torch.tensor(np.r_[before, answer])[None] for before in (made.ids, np.full_like(made.ids, -100)))
        want.append(network(ids, labels=labels).loss.item())
    assert run.curves["val_loss"][0] == pytest.approx(np.mean(want), rel=1e-4)


def test_a_short_run_prepares_only_the_rows_that_it_needs(store, prompt, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.generative.schedule.LEAST_TRAIN_ROWS", 1)
    monkeypatch.setattr("featurestore.generative.schedule.LEAST_VAL_ROWS", 1)
    options = QUICK | dict(max_steps=2, batch_size=1, precision="fp32", prompt=prompt, out=tmp_path / "a")
    with pytest.warns(featurestore.FstoreWarning, match="rows, drawn at random"):
        [run] = featurestore.finetune(store, REFERENCES["mistral"]().folder, **options)
    assert (run.n_train, run.n_val, run.n_test) == (2, 3, 5)


@pytest.mark.parametrize("preset", ["paligemma-pt-224", "qwen-vl", "llava"])
def test_only_adapter_weights_change_in_nf4(store, prompt, tmp_path, monkeypatch, preset):
    seen = {}
    adapt = training.with_new_adapter

    def watched(*arguments):
        seen["model"] = adapt(*arguments)
        seen["before"] = {name: tensor.clone() for name, tensor in seen["model"].state_dict().items()}
        return seen["model"]

    monkeypatch.setattr(training, "with_new_adapter", watched)
    [run] = featurestore.finetune(store, preset, weights=checkpoint(preset), prompt=prompt, out=tmp_path / "a", **QUICK)
    after = seen["model"].state_dict()
    changed = {name for name, tensor in seen["before"].items() if not torch.equal(tensor, after[name])}
    assert changed == {name for name in after if "lora_" in name}
    assert (
        len(changed) == len(load_file(tmp_path / "a/adapter_model.safetensors")) == 2 * 4 * 2
    )  # layers, qkvo, A and B
    assert any(name.endswith("nf4") for name in after)
    assert (run.precision, run.n_train, run.n_val, run.n_test) == ("nf4", 5, 5, 5)
    assert min(run.curves["val_loss"]) < run.curves["val_loss"][0]


@pytest.mark.parametrize(("lr", "worse"), [(1e-3, False), (50.0, True)])
@pytest.mark.filterwarnings("ignore:Training made the model worse:featurestore.FstoreWarning")
def test_a_note_says_when_training_made_the_model_worse(store, prompt, tmp_path, lr, worse):
    options = QUICK | dict(max_steps=1, validations=1, precision="fp32", lr=lr)
    [tuned] = featurestore.finetune(store, tiny.checkpoint("llama"), prompt=prompt, out=tmp_path / "a", **options)
    before, after = tuned.curves["val_loss"]
    assert after > before if worse else after < before
    assert any("made the model worse" in note for note in tuned.notes) == worse


def test_training_reseeds_none_of_the_host_s_generators(store, prompt, tmp_path):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.initial_seed()

    model = tiny.checkpoint("llama")
    before = state()
    options = QUICK | dict(max_steps=1, precision="fp32", seed=7)
    featurestore.finetune(store, model, prompt=prompt, out=tmp_path / "a", **options)
    assert state() == before


def test_the_adapter_remembers_its_question(store, prompt, tmp_path):
    options = QUICK | dict(max_steps=1, validations=1, precision="fp32")
    [tuned] = featurestore.finetune(store, tiny.checkpoint("llama"), prompt=prompt, out=tmp_path / "a", **options)
    [asked] = featurestore.zero_shot(store, tmp_path / "a")
    assert asked.settings["question"] == tuned.settings["question"]
    np.testing.assert_allclose(asked.predictions.probabilities, tuned.predictions.probabilities, atol=1e-5)


def test_the_adapter_is_a_model_like_any_other(cli, store, prompt):
    asking = ["--prompt", prompt, *(f"--wording={label}={words}" for label, words in WORDINGS.items()), "--json"]
    base = tiny.checkpoint("llama")
    quick = ["--lr", 1e-2, "--max-steps", 2]
    [tuned] = cli("finetune", "--model", base, "--precision", "bf16", "--out", "tuned", *quick, *asking)
    before, after = cli("zero-shot", "--model", base, "--model", "tuned", *asking)
    rows = [saved_rows(featurestore.load_run(store, run["run"])) for run in (tuned, before, after)]
    assert rows[0] == rows[2] != rows[1]
    assert store.model_settings("claims", "llama") is None
    assert cli("materialize", "--model", "tuned", "--input", "claim", "--json")["computed"] > 0
    assert "holds something else" in cli("finetune", "--model", base, "--out", "tuned", *asking, fails=True)
    assert "is an adapter" in cli("finetune", "--model", "tuned", *asking, fails=True)


def test_a_killed_run_resumes_and_keeps_the_best_checkpoint(store, prompt, tmp_path, monkeypatch):
    options = QUICK | dict(prompt=prompt, precision="fp32", max_steps=6, validations=6)
    [clean] = featurestore.finetune(store, tiny.checkpoint("llama"), out=tmp_path / "clean", **options)
    steps = []
    kept = {}

    def on_step_end(self, args, state, control, model, **_):
        steps.append(state.global_step)
        kept[state.global_step] = [
            weight.clone() for name, weight in sorted(model.state_dict().items()) if "lora" in name
        ]
        for weight in model.parameters() if state.global_step == 6 else ():
            weight.data.add_(1.0 if weight.requires_grad else 0.0)  # spoils the last checkpoint
        if steps == [1, 2, 3]:
            raise KeyboardInterrupt

    monkeypatch.setattr(training.Progress, "on_step_end", on_step_end)
    with pytest.raises(KeyboardInterrupt):
        featurestore.finetune(store, tiny.checkpoint("llama"), out=tmp_path / "killed", **options)
    assert not (tmp_path / "killed").exists()
    [resumed] = featurestore.finetune(store, tiny.checkpoint("llama"), out=tmp_path / "killed", **options)
    assert steps == [1, 2, 3, 3, 4, 5, 6]
    assert resumed.curves["val_loss"][:-1] == pytest.approx(clean.curves["val_loss"][:-1])
    best = 1 + int(np.argmin(resumed.curves["val_loss"][1:]))
    assert resumed.settings["best_step"] == best < 6
    saved = [weight for _, weight in sorted(load_file(tmp_path / "killed/adapter_model.safetensors").items())]
    assert all(map(torch.equal, saved, kept[best]))


@pytest.mark.filterwarnings("ignore:Only train and test have labels:featurestore.FstoreWarning")
@pytest.mark.filterwarnings("ignore:Skipped 1 :featurestore.FstoreWarning")
def test_without_val_part_of_train_is_held_out_and_skipped_rows_are_counted(tmp_path, rows, prompt):
    for row in rows[5:]:
        row.update(split="train", claim=f"the {row['id']}", claim_image=f"{row['id']}.png", evidence_image="")
        shutil.copy(tmp_path / "0.png", tmp_path / row["claim_image"])
        with (tmp_path / row["claim_image"]).open("ab") as file:
            file.write(row["id"].encode())
    (tmp_path / "r7.png").write_text("<html>")
    options = dict(prompt=prompt, out=tmp_path / "a", precision="fp32", **QUICK)
    [run] = featurestore.finetune(tables.add(tmp_path, rows), tiny.checkpoint("idefics3"), **options)
    assert (run.protocol, run.n_train + run.n_val, run.n_test) == ("holdout", 9, 5)
    assert list(run.left_out.values()) == [{"Refutes": 1}]
    assert json.loads((tmp_path / "a/adapter_config.json").read_text())["r"] == 16


@pytest.mark.parametrize("options", [dict(lr=0), dict(dropout=1), dict(precision="int8"), dict(epochs=float("nan"))])
def test_bad_settings_are_refused_first(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        featurestore.finetune(tmp_path, "smollm2", **options)


@pytest.mark.filterwarnings("ignore:1 of 5 .* copies:featurestore.FstoreWarning")
@pytest.mark.filterwarnings("ignore:Text was truncated:featurestore.FstoreWarning")
def test_copies_of_train_rows_do_not_choose_and_truncated_rows_are_counted(tmp_path, rows, prompt):
    for copy in (2, 6):  # a test row and a val row
        rows[copy].update(claim=rows[10]["claim"], evidence=rows[10]["evidence"])
    options = QUICK | dict(max_steps=1, precision="fp32", max_words=1)
    [run] = featurestore.finetune(
        tables.add(tmp_path, rows), REFERENCES["mistral"]().folder, prompt=prompt, out=tmp_path / "a", **options
    )
    assert (run.n_val, run.n_copies, run.n_cut) == (4, 1, 5)
    val = run.arrays("val.npz")
    assert rows[6]["id"] not in val["ids"]
    assert run.val_scores["macro_f1"] == pytest.approx(f1_score(val["labels"], val["predicted"], average="macro"))
    assert [run.classes[best] for best in val["probabilities"].argmax(1)] == val["predicted"].tolist()
