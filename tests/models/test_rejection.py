"""A row that a tokenizer or a processor rejects is skipped with its reason, and the others are stored."""

import shutil

import pytest
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import featurestore
from tests.engine import tiny
from tests.models.tiny import checkpoint


def embed(tmp_path, folder, columns, **options):
    store = featurestore.open(tmp_path / "store")
    count = len(next(iter(columns.values())))
    store.add_dataset("rows", {"id": list("abc"[:count]), "split": ["train"] * count, **columns})
    featurestore.materialize(store, folder, name="m", precision="fp32", **options)
    return store.features()[0].newest


@pytest.mark.parametrize("name", ["llama", "bert", "convbert"])
def test_texts_with_no_tokens_or_an_unknown_word(tmp_path, name):
    words = ["<pad>", *"a the cat sat on mat river".split()]  # noqa: SIM905
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "absent"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = shutil.copytree(tiny.checkpoint(name), tmp_path / "model")
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>").save_pretrained(folder)
    version = embed(tmp_path, folder, {"text": ["\u200b", "the river", "zebra"]})
    assert list(version.ids()) == ["b"]
    assert "no tokens" in version.skipped()["a"]
    assert "refused the row" in version.skipped()["c"]


@pytest.mark.slow
def test_images_that_are_too_thin_or_leave_no_room(tmp_path):
    paths = [str(tmp_path / f"{name}.png") for name in "abc"]
    for path, size in zip(paths, [(900, 2), (56, 56), (500, 500)], strict=True):
        Image.new("RGB", size).save(path)
    version = embed(tmp_path, checkpoint("qwen2.5-vl"), {"image": paths}, max_tokens=100)
    assert list(version.ids()) == ["b"]
    assert "aspect ratio" in version.skipped()["a"]
    assert "no room" in version.skipped()["c"]
