"""A row's likelihoods and reply are those of plain one-row calls, whatever its batch mates."""

import numpy as np
import pytest
import torch

import featurestore
from tests.engine import tables
from tests.generative.reference import REFERENCES, WORDINGS, saved_rows, shown, small_fixtures
from tests.models.tiny import CPU, checkpoint, settings_of

pytestmark = [pytest.mark.slow, small_fixtures]


def answers(store, folder, prompt, **options):
    """The scored run, and the rows of both it and a generated one."""
    options |= dict(prompt=prompt, wordings=WORDINGS, precision="fp32")
    [scored] = featurestore.zero_shot(store, folder, **options)
    [replied] = featurestore.zero_shot(store, folder, generate=True, max_new_tokens=6, **options)
    return scored, saved_rows(scored), saved_rows(replied)


@pytest.mark.parametrize("name", REFERENCES)
def test_likelihoods_and_replies_equal_one_row_calls(store, rows, prompt, tmp_path, name):
    plain = REFERENCES[name]()
    run, scored, replied = answers(store, plain.folder, prompt)
    for row, shares in zip(rows[:5], run.predictions.probabilities, strict=True):
        want = [plain.likelihood(*shown(tmp_path, row), WORDINGS[label]) for label in run.classes]
        assert scored[row["id"]]["log_probabilities"][0] == pytest.approx(want, rel=1e-4)
        assert shares == pytest.approx(torch.tensor(want).softmax(0).numpy(), abs=1e-4)
        assert replied[row["id"]]["replies"] == [plain.reply(*shown(tmp_path, row), 6)]
    assert any(row["replies"][0] for row in replied.values())


@pytest.mark.parametrize("preset", ["qwen-vl", "qwen-7b", "qwen-7b-int4"])
def test_qwen_answers_at_its_prompt_s_rotary_scale(tmp_path, rows, prompt, preset):
    """Its network is ours, so the reference is that network on one whole row at a time, with no cache."""
    model = settings_of(preset, precision="fp32", prompt="chat").open()
    generator = model.load_with_head(CPU)
    takes_images = preset == "qwen-vl"

    def prompt_of(row):
        image, text = shown(tmp_path, row)
        return model.prompts([[model.picture(image), text] if takes_images else [text]])[0]

    @torch.inference_mode()
    def logits(made, answer):
        ids = torch.tensor([*made.ids, *answer])
        embeddings = generator.get_input_embeddings()(ids)
        if takes_images:
            embeddings[: len(made.ids)][made.ids == model.image_token_id] = model.encode_images(made.pictures)[0]
        with model.fixed_batch_key(model.batch_key(made)):
            return generator(inputs_embeds=embeddings[None]).logits[0, len(made.ids) - 1 :].log_softmax(-1)

    rows[4]["evidence"] += " red" * 100
    rows[2]["evidence"] += " red" * (127 - len(prompt_of(rows[2]).ids))  # its answer crosses a threshold
    assert len({model.batch_key(prompt_of(row)) for row in rows[:5]}) > 1
    run, scored, replied = answers(tables.add(tmp_path, rows), checkpoint(preset), prompt)
    for row in rows[:5]:
        made = prompt_of(row)
        reply = []
        labels = [model.tokenizer.encode(WORDINGS[label]) for label in run.classes]
        want = [float(logits(made, ids)[np.arange(len(ids)), ids].sum()) for ids in labels]
        assert scored[row["id"]]["log_probabilities"][0] == pytest.approx(want, rel=1e-4)
        while (
            len(reply) < 6
            and (token := int(logits(made, reply)[-1].argmax())) not in generator.generation_config.eos_token_id
        ):
            reply.append(token)
        assert replied[row["id"]]["replies"] == [model.tokenizer.decode(reply, skip_special_tokens=True)]
