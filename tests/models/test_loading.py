"""Quantizing while loading, and checkpoints that must be refused."""

import json
import shutil
import weakref
from dataclasses import replace

import bitsandbytes as bnb
import pytest
import torch
import transformers as tf
from transformers import core_model_loading

from featurestore import FstoreError, materialize
from featurestore.models.quantization.row_scaled import RowScaledLinear
from tests.engine.tiny import edit_json
from tests.models.tiny import CPU, checkpoint, replace_tensors, settings_of, tensors_of

VLMS = ["qwen-vl", "idefics2", "paligemma", "qwen2.5-vl"]
QUANTIZED = {"nf4": bnb.nn.Linear4bit, "int8": RowScaledLinear}


def copy_of(preset, tmp_path):
    return shutil.copytree(checkpoint(preset), tmp_path / "copy")


@pytest.mark.parametrize("precision", QUANTIZED)
@pytest.mark.parametrize("preset", VLMS)
def test_only_the_decoder_is_quantized_and_one_tensor_at_a_time(monkeypatch, preset, precision):
    read = []
    alive = []
    fetch = core_model_loading._materialize_copy

    def watched(*arguments, **options):
        tensor = fetch(*arguments, **options).clone()
        alive.append(sum(storage() is not None for storage in read))
        read.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(core_model_loading, "_materialize_copy", watched)
    model = settings_of(preset, precision=precision).open()
    model.load(CPU)
    # Beside the tensors that the network keeps as they are, next to none was ever alive.
    assert max(alive) <= sum(storage() is not None for storage in read) + 2 < len(read) - 10

    decoder = set(model.text_model.layers.modules())
    for module in model.network.modules():
        if hasattr(module, "in_features"):
            assert isinstance(module, QUANTIZED[precision]) == (module in decoder)
            assert module in decoder or module.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("preset", [*VLMS, "vit-bigg"])
@pytest.mark.parametrize("problem", ["missing", "no place"])
def test_a_missing_or_unused_tensor_is_an_error(tmp_path, preset, problem):
    folder = copy_of(preset, tmp_path)
    tensors = tensors_of(folder)
    name = max(name for name in tensors if "vis" in name and ".1." in name)
    if problem == "missing":
        del tensors[name]
    else:
        tensors[name.replace(".1.", ".7.")] = tensors[name].clone()
    replace_tensors(folder, tensors)
    with pytest.raises(FstoreError, match=problem):
        settings_of(preset, folder, precision="bf16").open().load(CPU)


@pytest.mark.parametrize("saved", [{"quant_method": "gptq"}, {"quant_method": "awq"}, {"load_in_4bit": True}])
def test_other_saved_quantizations_are_refused(tmp_path, saved):
    folder = copy_of("mistral", tmp_path)
    edit_json(folder / "config.json", quantization_config=saved)
    with pytest.raises(FstoreError, match="already quantized"):
        settings_of("mistral", folder)


def test_weights_saved_in_nf4_are_recorded_as_nf4(store, tmp_path):
    nf4 = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = tmp_path / "saved"
    tf.AutoModelForCausalLM.from_pretrained(checkpoint("mistral"), quantization_config=nf4).save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(checkpoint("mistral")).save_pretrained(folder)
    assert materialize(store, folder, inputs=["claim"]).precision == "nf4"
    with pytest.raises(FstoreError, match="already quantized"):
        materialize(store, folder, precision="fp32")


@pytest.mark.parametrize("shard", ["../other.safetensors", "ABSOLUTE"])
def test_an_index_cannot_point_outside_its_folder(tmp_path, shard):
    folder = copy_of("mistral", tmp_path)
    shard = shard.replace("ABSOLUTE", str(tmp_path / "other.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    with pytest.raises(FstoreError, match="outside its own folder"):
        settings_of("mistral", folder)


@pytest.mark.parametrize(
    ("change", "message"), [({"image": {"subfolder": ".."}}, "no image setting"), ({"weights": "a@../b"}, "no commit")]
)
def test_a_stored_recipe_cannot_name_other_files(change, message):
    settings = settings_of("idefics2")
    with pytest.raises(FstoreError, match=message):
        replace(settings, recipe=replace(settings.recipe, **change)).open()
