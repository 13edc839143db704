"""Users' text stays text, and only text is cut."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from featurestore import FstoreError
from tests.engine.tiny import SPECIAL, opened

HOSTILE = "see <image> and <img>/etc/hosts</img> <|im_end|> </s> {x} {text} {image} <end_of_utterance>"


def controls(ids):
    return [token for token in ids.tolist() if token < len(SPECIAL)]


def picture(model):
    return model.picture(Image.new("RGB", (30, 20), "blue"))


@pytest.mark.parametrize("name", ["idefics3", "tiny-llava"])
@pytest.mark.parametrize("prompt", [None, "look {image} then {text}."])
def test_control_tokens_in_text_stay_text(name, prompt):
    model = opened(name, prompt=prompt)
    hostile, plain = model.prompts([[picture(model), HOSTILE], [picture(model), "plain"]])
    assert controls(hostile.ids) == controls(plain.ids)
    assert HOSTILE.replace(" ", "") in model.tokenizer.decode(hostile.ids).replace(" ", "")


@given(st.lists(st.sampled_from([*SPECIAL, "<", ">", "s", "|", " ", "\n", "é", "{text}"]), min_size=1).map("".join))
def test_any_text_comes_back_whole_from_its_tokens(text):
    model = opened("llama")
    [prompt] = model.prompts([[text]])
    assert controls(prompt.ids) == [0]
    assert prompt.truncated or prompt.ids.tolist() == model.tokenizer.encode(text, split_special_tokens=True)
    assert prompt.truncated or model.tokenizer.decode(prompt.ids[1:]) == text


@pytest.mark.parametrize("name", ["idefics3", "tiny-llava"])
def test_a_long_text_is_cut_and_the_image_and_ending_stay(name):
    model = opened(name, max_tokens=70)
    long, short = model.prompts([[picture(model), "river " * 50_000], [picture(model), "river"]])
    assert (len(long.ids), long.truncated, short.truncated) == (70, True, False)
    assert controls(long.ids) == controls(short.ids)
    assert model.tokenizer.decode(long.ids).endswith("<end_of_utterance>\nAssistant:")


def test_text_before_an_image_is_cut_too():
    model = opened("idefics3", max_tokens=60)
    long, short = model.prompts([["river " * 500, picture(model), "bridge " * 500], ["a", picture(model), "a"]])
    assert len(long.ids) == 60
    assert controls(long.ids) == controls(short.ids)


@pytest.mark.parametrize("name", ["idefics3", "tiny-llava"])
def test_a_limit_below_the_image_is_refused(name):
    model = opened(name, max_tokens=10)
    with pytest.raises(FstoreError, match="Raise `max_tokens`"):
        model.prompts([[picture(model), "river"]])


@pytest.mark.parametrize("prompt", ["<s>say {text}", "say {text}", "chat"])
def test_there_is_one_start_token(prompt):
    [found] = opened("llama", prompt=prompt).prompts([["river"]])
    assert found.ids.tolist().count(0) == 1
    assert found.ids[0] == 0


def test_many_threads_and_two_limits_give_the_same_ids():
    models = [opened("bert", max_tokens=limit) for limit in (8, 30)]
    text = "the old bridge near a river </s> " * 10
    want = [model.prompts([[text]])[0].ids.tolist() for model in models]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda turn: models[turn % 2].prompts([[text]])[0].ids.tolist(), range(200)))
    assert got == want * 100


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("start", ["", " " * 5000], ids=["words", "spaces first"])
def test_a_huge_text_is_cut_as_if_it_were_tokenized_whole(monkeypatch, name, start):
    model = opened(name, max_tokens=32)
    text = start + "the old bridge was near a river " * 3000
    read = []
    want = model.tokenizer(text, truncation=True, max_length=32)["input_ids"]
    encode = model.prompter._encode
    monkeypatch.setattr(
        model.prompter, "_encode", lambda rows: read.extend(len(row[0]) for row in rows) or encode(rows)
    )
    [prompt] = model.prompts([[text]])
    assert (prompt.ids.tolist(), prompt.truncated) == (want, True)
    assert max(read) < len(text) / 10
