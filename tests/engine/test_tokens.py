"""Stored tokens are plain transformers' hidden states, and their mean is the `mean` view."""

import shutil

import numpy as np
import pytest
import torch
import transformers as tf

from featurestore import materialize
from featurestore.errors import StorageError
from tests.engine import reference, tables
from tests.engine.tiny import checkpoint


def by_row(read):
    spans = map(slice, read.offsets[:-1], read.offsets[1:])
    return {row: (read.vectors[span], read.token_ids[span]) for row, span in zip(read.ids, spans, strict=True)}


@torch.inference_mode()
def plain_states(plain, images, text):
    """A row's output and its ids."""
    if isinstance(plain, reference.Chat):
        inputs = plain.inputs(images, text)
        return plain.model(**inputs, output_hidden_states=True), inputs["input_ids"][0].tolist()
    if isinstance(plain, reference.Vision):
        inputs = tf.AutoImageProcessor.from_pretrained(plain.source, backend="pil")(images, return_tensors="pt")
        return plain.model(**inputs, output_hidden_states=True), [-2] + [-1] * 16
    ids = plain.tokenizer.encode(text)
    if isinstance(plain, reference.Dual):
        padded = torch.tensor([ids + [1] * (24 - len(ids))])
        return plain.model.get_text_features(padded, output_hidden_states=True), ids
    return plain.model(torch.tensor([ids]), output_hidden_states=True), ids


@pytest.mark.parametrize(
    ("name", "input", "plain"),
    [
        ("llama", "mm_text", lambda source: reference.Text(source, 256)),
        ("gpt2", "claim", lambda source: reference.Text(source, 128)),
        ("tiny-siglip", "claim", reference.Dual),
        ("vit", "claim_image", reference.Vision),
        ("packed-llava", "mm_claim", lambda source: reference.Chat(source, 256)),
    ],
)
def test_tokens_equal_hidden_states(tmp_path, rows, batches, name, input, plain):
    rows = [row for row in rows if row["id"] != "r1"]
    store = tables.add(tmp_path, rows)
    materialize(store, checkpoint(name), inputs=input, views=["tokens", "tokens-l1", "mean"], precision="fp32")
    assert all(pack.new.sum() < pack.lengths.sum() for pack in batches if len(pack.lengths) > 2)  # prefixes are shared
    last, first = (by_row(store.read(f"{name}:{input}:{view}")) for view in ("tokens", "tokens-l1"))
    means = tables.vectors(store, f"{name}:{input}")
    plain = plain(checkpoint(name))
    for row in rows:
        output, ids = plain_states(plain, *tables.shown(tmp_path, row, store.dataset().inputs[input]))
        vectors, stored_ids = last[row["id"]]
        assert stored_ids.tolist() == ids
        np.testing.assert_allclose(vectors, output.last_hidden_state[0, : len(ids)], atol=1e-4)
        np.testing.assert_allclose(first[row["id"]][0], output.hidden_states[1][0, : len(ids)], atol=1e-4)
        np.testing.assert_allclose(vectors.mean(axis=0), means[row["id"]], atol=1e-5)


def test_windows_give_each_token_once_and_half_precision_is_stored_so(store, rows):
    options = dict(inputs="evidence", views=["tokens", "mean"], long="windows", precision="bf16")
    expected = materialize(store, checkpoint("bert"), dry_run=True, **options).estimate.disk_bytes
    materialize(store, checkpoint("bert"), **options)
    read = store.read("bert:evidence:tokens")
    vectors, ids = by_row(read)["r1"]
    assert ids.tolist() == tf.AutoTokenizer.from_pretrained(checkpoint("bert")).encode(rows[1]["evidence"])
    np.testing.assert_allclose(vectors.mean(axis=0), tables.vectors(store, "bert:evidence")["r1"], atol=1e-3)
    assert read.version.arrays["tokens"].data_type == "float16"
    assert sum(version.bytes for version in read.versions) == pytest.approx(expected, rel=0.05)


def test_what_the_disk_cannot_hold_is_refused_before_the_model_loads(store, batches, monkeypatch):
    usage = shutil.disk_usage(store.location)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StorageError, match=r"0\.1 MB free"):
        materialize(store, checkpoint("llama"), inputs="evidence", views="tokens", precision="fp32")
    assert not batches
