"""Windows over a long text equal a plain loop over the same windows."""

import numpy as np
import pytest
import torch
import transformers as tf

import featurestore
from featurestore import materialize
from featurestore.errors import FstoreError
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint
from tests.expected import may_warn

pytestmark = pytest.mark.slow

LIMIT = 24


@torch.inference_mode()
def plain_loop(network, ids, before, after, limit=LIMIT, pad_to=0, **inputs):
    """The mean over all tokens, each from the first window that holds it; and the weighted mean of last tokens."""
    end = len(ids) - after
    room = limit - before - after
    states = {}
    lasts = []
    weights = []
    start = before
    while len(states) < len(ids):
        is_last = start + room >= end
        places = [*range(before), *range(start, min(start + room, end)), *range(end, len(ids))]
        window = [ids[place] for place in places] + [1] * (pad_to - len(places))
        output = network(input_ids=torch.tensor([window]), **inputs).last_hidden_state[0, : len(places)].numpy()
        new = {
            at: state for at, state in zip(places, output, strict=True) if at not in states and (at < end or is_last)
        }
        states |= new
        lasts.append(output[-1])
        weights.append(len(new))
        start += room - room // 4
    return {"mean": np.mean(list(states.values()), axis=0), "last": np.average(lasts, axis=0, weights=weights)}


def assert_equal(store, feature, want):
    for view in ("mean", "last"):
        got = tables.vectors(store, f"{feature}:{view}")
        assert max(tables.relative_error(got[row], want[row][view]) for row in want) < 1e-4


@pytest.mark.parametrize(
    ("name", "before", "after"), [("llama", 1, 0), ("bert", 1, 1), ("gpt2", 0, 0), ("tiny-siglip", 0, 1)]
)
def test_windows_equal_a_plain_loop(store, rows, tmp_path, name, before, after):
    options = dict(inputs="evidence", pooling="last", long="windows", max_tokens=LIMIT, precision="fp32")
    done = materialize(store, checkpoint(name), **options)
    assert not any(feature.cut for feature in done.features)
    tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint(name))
    network = tf.AutoModel.from_pretrained(checkpoint(name)).eval()
    fixed = {"pad_to": LIMIT} if name == "tiny-siglip" else {}
    network = network.text_model if fixed else network
    want = {row["id"]: plain_loop(network, tokenizer.encode(row["evidence"]), before, after, **fixed) for row in rows}
    assert_equal(store, f"{name}:evidence", want)


@pytest.mark.parametrize("name", ["packed-llava", "tiny-llava"])
def test_each_window_has_the_template_and_the_image(tmp_path, rows, name):
    store = tables.add(tmp_path, rows[:2])
    options = dict(inputs="mm_evidence", pooling="last", long="windows", max_tokens=100, precision="fp32")
    materialize(store, checkpoint(name), **options)
    chat = reference.Chat(checkpoint(name), 100)
    inputs = chat.inputs(*tables.shown(tmp_path, rows[1], ["evidence_image", "evidence"]))
    ids = inputs["input_ids"][0].tolist()
    before = len(ids) - ids[::-1].index(chat.model.config.image_token_id)
    after = len(ids) - ids.index(chat.processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>"))
    want = plain_loop(chat.model, ids, before, after, 100, pixel_values=inputs["pixel_values"])
    assert_equal(store, f"{name}:mm_evidence", {"r1": want})


def test_the_limit_is_recorded_and_short_rows_are_reused(store, rows):
    def job(name, **options):
        return materialize(store, checkpoint("bert"), name=name, inputs="evidence", precision="fp32", **options)

    job("plain")
    assert job("cut", long="cut").computed == 0
    assert job("windows", long="windows").computed == 1
    job("narrow", long="windows", max_tokens=8)
    narrow = store.read("narrow:evidence", "train").version
    assert (narrow.recipe["long"], narrow.recipe["max_windows"], narrow.cut().tolist()) == ("windows", 32, ["r1"])
    encoded = featurestore.Encoder.from_feature(store, "windows:evidence").encode(rows[1]["evidence"])
    np.testing.assert_allclose(encoded, tables.vectors(store, "windows:evidence")["r1"], atol=1e-5)
    with pytest.raises(FstoreError, match="windows"):
        job("windows", backend="onnx")


@may_warn("Text was truncated")
def test_compare_finds_a_label_that_only_the_last_paragraph_shows(tmp_path):
    rng = np.random.default_rng(0)
    endings = {"yes": " 1 2 3" * 6, "no": " 7 8 9" * 6}
    rows = [
        {"id": f"r{number}", "split": split, "text": tables.sentence(rng, 70) + endings[label], "label": label}
        for number, (split, label) in enumerate(
            zip(["train"] * 40 + ["val", "val", "test", "test"] * 20, [*endings] * 60, strict=True)
        )
    ]
    store = tables.add(tmp_path, rows)
    windows, cut = featurestore.compare(store, checkpoint("bert"), precision="fp32")
    assert (windows.setup, cut.setup) == ("bert-windows:text", "bert:text")
    assert windows.macro_f1 > 0.95
    assert cut.macro_f1 < 0.7
    tables.add(tmp_path, [{**row, "text": "red " + row["text"]} for row in rows[:6]], "new")
    assert featurestore.predict(store, windows, tmp_path / "new.csv").predicted.tolist() == [*endings] * 3
