"""Folders that PEFT wrote by itself, as models."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import featurestore
from featurestore.errors import FstoreError
from featurestore.models.quantization.nf4 import import_bitsandbytes
from tests.engine import reference, tables, tiny

pytestmark = pytest.mark.slow

KINDS = {
    "plain": ("llama", tf.AutoModelForCausalLM, dict(task_type="CAUSAL_LM")),
    "patterns": ("llama", tf.AutoModelForCausalLM, dict(use_rslora=True, alpha_pattern={"^model.layers.1.*q_proj": 3})),
    "dora": ("llama", tf.AutoModelForCausalLM, dict(use_dora=True, target_modules="all-linear")),
    "whole layers": ("llama", tf.AutoModelForCausalLM, dict(modules_to_save=["norm", "lm_head"])),
    "no head": ("gpt2", tf.AutoModel, dict(fan_in_fan_out=True)),
    "classifier": ("bert", tf.AutoModelForSequenceClassification, dict(task_type="SEQ_CLS")),
}


def write_adapter(folder, kind="plain", seed=0):
    """Gives the adapted network, without its head."""
    import_bitsandbytes()
    import peft

    base, loader, options = KINDS[kind]
    model = peft.get_peft_model(
        loader.from_pretrained(tiny.checkpoint(base), use_kernels=False), peft.LoraConfig(**options)
    )
    torch.manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval().get_base_model().base_model


def embed(store, folder, **options):
    return featurestore.materialize(store, folder, inputs="claim", **options)


@pytest.mark.parametrize("kind", KINDS)
def test_vectors_equal_peft_s(store, rows, tmp_path, kind):
    plain = reference.Text(tiny.checkpoint(KINDS[kind][0]), 64)
    plain.model = write_adapter(tmp_path / "lora", kind)
    embed(store, tmp_path / "lora", precision="fp32")
    reference.assert_equal_rows(store, "lora", tmp_path, rows, plain)


@pytest.mark.parametrize("kind", ["plain", "dora"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("nf4", 0.35)])
def test_lower_precisions_keep_the_adapter(store, rows, tmp_path, kind, precision, tolerance):
    plain = reference.Text(tiny.checkpoint("llama"), 64)
    base = plain([], rows[0]["claim"])["mean"]
    plain.model = write_adapter(tmp_path / "lora", kind)
    embed(store, tmp_path / "lora", precision=precision)
    got = tables.vectors(store, "lora:claim")["r0"]
    want = plain([], rows[0]["claim"])["mean"]
    assert tables.relative_error(got, want) < min(tolerance, tables.relative_error(got, base))


@pytest.mark.filterwarnings("ignore:The recipe of lora changes:featurestore.FstoreWarning")
def test_its_weights_are_part_of_the_recipe(store, tmp_path):
    write_adapter(tmp_path / "lora")
    first = embed(store, tmp_path / "lora").computed
    assert embed(store, tiny.checkpoint("llama")).computed == first
    assert "adapter" not in store.resolve("llama:claim", "test").version.recipe
    assert embed(store, "lora").computed == 0
    write_adapter(tmp_path / "lora", seed=1)
    assert embed(store, "lora").computed == first
    (tmp_path / "lora").rename(tmp_path / "moved")
    with pytest.raises(FstoreError, match="`weights`"):
        embed(store, "lora")
    assert embed(store, "lora", weights=tmp_path / "moved").computed == 0
    with pytest.raises(FstoreError, match="already stands for"):
        embed(store, tmp_path / "moved", name="llama")
    write_adapter(tmp_path / "moved", "no head")
    embed(store, "lora", max_tokens=64)
    assert store.model_settings("claims", "lora")["source"] == str(tiny.checkpoint("gpt2"))


@pytest.mark.parametrize("change", [("layers.1", "layers.7"), ("1.self_attn.q_proj.lora_B", "1.mlp.up_proj.lora_B")])
def test_a_tensor_out_of_place_is_an_error(store, tmp_path, change):
    write_adapter(tmp_path / "lora")
    file = tmp_path / "lora/adapter_model.safetensors"
    save_file({name.replace(*change): tensor.clone() for name, tensor in load_file(file).items()}, file)
    with pytest.raises(FstoreError, match=r"doesn't fit|Can't load"):
        embed(store, tmp_path / "lora")
