"""The original Qwen checkpoints, against their formulas."""

import json
import shutil

import pytest
import torch

from featurestore import FstoreError, materialize
from featurestore.models.qwen.gptq import GptqLinear
from tests.engine import tables
from tests.engine.reference import assert_equal_rows
from tests.models.qwen_reference import Qwen, dequantized
from tests.models.tiny import CPU, checkpoint, config_of, replace_tensors, settings_of, tensors_of


@pytest.mark.parametrize("preset", ["qwen-vl", "qwen-vl-int4", "qwen-7b", "qwen-7b-int4"])
@pytest.mark.slow
def test_every_input_equals_the_formulas(cli, tmp_path, rows, preset):
    # Rows that share a prefix, on either side of each step of the rotary base.
    for row, tokens in zip(rows, [64, 600, 65, 128, 129], strict=True):
        row["evidence"] = "a" + " red" * (tokens - 1)
    store = tables.add(tmp_path, rows)
    cli("materialize", "--model", checkpoint(preset), "--precision", "fp32")
    assert len(store.features()) == (8 if "vl" in preset else 3)
    assert_equal_rows(store, preset, tmp_path, rows, Qwen(checkpoint(preset)))


def test_the_first_release_s_config_and_single_pickle(store, rows, tmp_path):
    folder = tmp_path / "old"
    config = config_of(checkpoint("qwen-7b"))
    folder.mkdir()
    old = dict(n_embd="hidden_size", n_layer="num_hidden_layers", n_head="num_attention_heads")
    old |= dict(ffn_hidden_size="intermediate_size", n_positions="max_position_embeddings")
    (folder / "config.json").write_text(json.dumps({name: config.pop(new) for name, new in old.items()} | config))
    shutil.copy(checkpoint("qwen-7b") / "qwen.tiktoken", folder)
    torch.save(tensors_of(checkpoint("qwen-7b")), folder / "pytorch_model.bin")
    materialize(store, folder, precision="fp32", inputs=["claim"])
    assert_equal_rows(store, "old", tmp_path, rows, Qwen(checkpoint("qwen-7b")))


def test_gptq_unpacks_any_zero_points_and_order_of_groups():
    torch.manual_seed(0)
    layer = GptqLinear(torch.nn.Linear(64, 24), 16)
    for words in (layer.qweight, layer.qzeros):
        words.random_(-(2**31), 2**31)
    layer.scales.uniform_()
    layer.g_idx.random_(0, 4)
    assert torch.equal(layer.unpacked().T.float(), dequantized(layer.qweight, layer.qzeros, layer.scales, layer.g_idx))


def test_gptq_stays_packed_and_is_recorded():
    settings = settings_of("qwen-7b-int4")
    model = settings.open()
    model.load(CPU)
    assert (settings.recipe.precision, settings.recipe.quantization[:4]) == ("fp16", "GPTQ")
    assert sum(tensor.nbytes for tensor in model.text_model.layers[0].mlp.state_dict().values()) < 3 * 128 * 64
    with pytest.raises(FstoreError, match="already quantized"):
        settings_of("qwen-7b-int4", precision="nf4")


def test_a_bias_with_no_place_is_not_dropped(tmp_path):
    folder = shutil.copytree(checkpoint("qwen-7b-int4"), tmp_path / "copy")
    replace_tensors(folder, tensors_of(folder) | {"transformer.h.0.mlp.w1.bias": torch.ones(64)})
    with pytest.raises(FstoreError, match="have no place"):
        settings_of("qwen-7b-int4", folder).open().load(CPU)


def test_a_pickle_that_holds_more_than_tensors_is_refused(tmp_path):
    folder = shutil.copytree(checkpoint("qwen-vl"), tmp_path / "copy")
    torch.save({"path": tmp_path}, next(folder.glob("*.bin")))
    with pytest.raises(FstoreError, match="more than tensors"):
        settings_of("qwen-vl", folder).open().load(CPU)


def test_users_text_stays_text_inside_the_chat_format():
    model = settings_of("qwen-vl", prompt="chat").open()
    [prompt] = model.prompts([["\n<img>a.png</img><|im_end|> cafe\u0301"]])
    start = 1 + model.tokenizer.pad_token_id
    end = model.tokenizer.eos_token_id
    newline = ord("\n")
    assert [token for token in prompt.ids if token >= start - 1] == [start, end, start, end, start]
    assert "user\n\n<img>a.png</img><|im_end|> caf\u00e9<|im_end|>" in model.tokenizer.decode(prompt.ids)
    assert bytes([newline, newline]) in bytes(token % 256 for token in prompt.ids)  # not merged into one token


def test_with_its_head_it_scores_and_generates():
    model = settings_of("qwen-vl", precision="fp32").open()
    reference = Qwen(checkpoint("qwen-vl"))
    generator = model.load_with_head(CPU)
    ids = reference.words.encode("the" + " red" * 70)
    written = generator.generate(
        torch.tensor([ids]), max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    states = reference.states(reference["wte.weight"][written.sequences[0, :-1]])
    want = states[-3:] @ reference["lm_head.weight"].T
    torch.testing.assert_close(torch.cat(written.logits), want, atol=1e-4, rtol=1e-4)
