"""Each preset, in its published layout and through the command line, equals transformers' one-row result."""

import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

from benchmarks import trios
from featurestore.models.presets import presets
from tests.engine import reference, tables
from tests.engine.reference import assert_equal_rows, pooled
from tests.engine.tiny import edit_json
from tests.models.tiny import CPU, checkpoint, settings_of

pytestmark = pytest.mark.slow

LIMIT = 512
PAPER = ["qwen-vl", "qwen-7b", "vit-bigg", "idefics2", "mistral", "paligemma", "gemma", "qwen2.5-vl"]
OTHERS = ["llava", "minilm", "paligemma-pt-224", "qwen-7b-int4", "qwen-vl-int4"]
OTHERS += ["siglip", "siglip-base", "smollm2", "smolvlm"]
GENERATIVE = [preset for preset in PAPER if preset != "vit-bigg"]


class Truncating(reference.Reference):
    """A text that is too long loses words, which are one token each, until the prompt fits."""

    def __init__(self, preset):
        self.source = checkpoint(preset)
        self.tokenizer = tf.AutoTokenizer.from_pretrained(checkpoint(preset))
        loader = tf.AutoModelForCausalLM if preset in ("mistral", "gemma") else tf.AutoModelForImageTextToText
        whole, report = loader.from_pretrained(self.source, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"]
        self.model = whole.model

    def views(self, images, text):
        if text and (excess := self.inputs(images, text)["input_ids"].shape[1] - LIMIT) > 0:
            text = " ".join(text.split(" ")[:-excess])
        return pooled(self.model(**self.inputs(images, text), output_hidden_states=True))

    def turn(self, images, text):
        parts = [{"type": "image"} for _ in images]
        if text:
            parts.append({"type": "text", "text": text})
        return [{"role": "user", "content": parts}]


class Gemma(Truncating):
    def inputs(self, images, text):
        return self.tokenizer(text, return_tensors="pt")


class Mistral(Truncating):
    def inputs(self, images, text):
        return self.tokenizer(f"[INST] {text} [/INST]", return_tensors="pt")


class Idefics2(Truncating):
    def inputs(self, images, text):
        processor = tf.AutoProcessor.from_pretrained(self.source)
        size = {"longest_edge": 448, "shortest_edge": 378}
        processor.image_processor = tf.Idefics2ImageProcessorPil(size=size, do_image_splitting=False)
        prompt = processor.apply_chat_template(self.turn(images, text), add_generation_prompt=True)
        inputs = processor(text=[prompt], images=[images] if images else None, return_tensors="pt")
        if len(images) < 2:
            return inputs
        # The processor would pad one image to the other's size.
        seen = [self.model.get_image_features(**processor(images=[one], return_tensors="pt")) for one in images]
        embeddings = self.model.get_input_embeddings()(inputs["input_ids"])
        embeddings[inputs["input_ids"] == processor.image_token_id] = torch.cat([one.pooler_output[0] for one in seen])
        return {"inputs_embeds": embeddings}


class PaliGemma(Truncating):
    def inputs(self, images, text):
        if not images:  # its processor insists on an image
            ids = self.tokenizer(f"<bos>{text}\n", add_special_tokens=False, return_tensors="pt")["input_ids"]
            return {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}
        processor = tf.AutoProcessor.from_pretrained(self.source)
        processor.image_processor = tf.AutoImageProcessor.from_pretrained(self.source, backend="pil")
        inputs = processor(images=[images], text=["<image>" * len(images) + text], return_tensors="pt")
        return {name: inputs[name] for name in ("input_ids", "token_type_ids", "pixel_values")}


class Qwen25(Truncating):
    def inputs(self, images, text):
        pixels = tf.Qwen2VLImageProcessorPil()(images, return_tensors="pt") if images else {"image_grid_thw": []}
        slots = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"]]
        shown = "".join(f"<|vision_start|>{one}<|vision_end|>" for one in slots)
        prompt = f"<|im_start|>user\n{shown}{text}<|im_end|>\n<|im_start|>assistant\n"
        ids = self.tokenizer(prompt, return_tensors="pt")["input_ids"]
        kinds = (ids == self.model.config.image_token_id).long()
        return {"input_ids": ids} | ({"mm_token_type_ids": kinds, **pixels} if images else {})


REFERENCES = {"gemma": Gemma, "mistral": Mistral, "idefics2": Idefics2, "paligemma": PaliGemma, "qwen2.5-vl": Qwen25}


@pytest.mark.parametrize("preset", REFERENCES)
def test_a_folder_gets_its_family_s_treatment(cli, store, rows, tmp_path, preset):
    result = cli("materialize", "--model", checkpoint(preset), "--precision", "fp32", "--json")
    assert any(feature["cut"] for feature in result["models"][0]["features"])
    assert not settings_of(preset).recipe.family.startswith("any")
    assert_equal_rows(store, preset, tmp_path, rows, REFERENCES[preset](preset))


def test_vit_bigg_is_the_image_tower_alone(cli, store, rows, tmp_path):
    weights = checkpoint("vit-bigg")
    cli("materialize", "--model", "vit-bigg", "--weights", weights, "--precision", "fp32", "--pooling", "projected")
    assert {feature.input for feature in store.features()} == {"claim_image", "evidence_image"}
    assert_equal_rows(store, "vit-bigg", tmp_path, rows, reference.Dual(weights))
    assert "takes one image" in cli("materialize", "--model", "vit-bigg", "--input", "claim", fails=True)


@pytest.mark.parametrize("preset", GENERATIVE)
def test_presets_run_in_nf4_close_to_float32(cli, store, preset):
    name = presets()[preset].inputs[0]
    common = ["materialize", "--model", preset, "--weights", checkpoint(preset), "--input", name]
    assert cli(*common, "--json")["models"][0]["precision"] == "nf4"
    cli(*common, "--as", "exact", "--precision", "fp32")
    got, want = (np.stack(list(tables.vectors(store, f"{model}:{name}").values())) for model in (preset, "exact"))
    assert 0.01 < tables.relative_error(got, want) < 0.4


@pytest.mark.parametrize(("preset", "start"), [("mistral", 1), ("gemma", 2), ("idefics2", 1), ("paligemma", 2)])
@pytest.mark.parametrize("prompt", [None, "START{text}"])
def test_one_start_token_whatever_the_text_spells(preset, start, prompt):
    prompt = prompt and prompt.replace("START", "<s>" if start == 1 else "<bos>")
    model = settings_of(preset, prompt=prompt).open()
    [made] = model.prompts([["<s> the <bos> red <image>"]])
    assert (made.ids[0], made.ids.tolist().count(start)) == (start, 1)
    assert model.image_token_id not in made.ids


def test_qwen25_shrinks_a_large_photo():
    assert 1200 < settings_of("qwen2.5-vl").open().picture(Image.new("RGB", (2000, 1500))).tokens <= 1280


@pytest.mark.parametrize("preset", GENERATIVE)
def test_the_network_comes_with_its_head_on_request(preset):
    model = settings_of(preset).open()
    generator = model.load_with_head(CPU)
    ids = torch.from_numpy(model.prompts([["the red river"]])[0].ids)[None]
    assert type(generator.lm_head) is torch.nn.Linear
    assert generator.get_input_embeddings() is model.text_model.get_input_embeddings()
    assert generator(input_ids=ids).logits.shape == (*ids.shape, 1024)


@pytest.mark.parametrize("preset", OTHERS)
def test_the_other_presets_run_with_their_defaults(cli, store, preset):
    result = cli("materialize", "--model", preset, "--weights", checkpoint(preset), "--split", "test", "--json")
    assert result["computed"] > 0 == result["skipped"]


def test_idefics2_reads_the_chat_format_where_its_release_keeps_it(tmp_path):
    folder = shutil.copytree(checkpoint("idefics2"), tmp_path / "copy")
    edit_json(folder / "processor_config.json", chat_template=(folder / "chat_template.jinja").read_text())
    (folder / "chat_template.jinja").unlink()
    model = settings_of("idefics2", folder).open()
    assert model.tokenizer.decode(model.prompts([["the river"]])[0].ids).endswith("\nAssistant:")


def test_the_trios_benchmark_runs(capsys):
    trios.main(["--tiny", "--trio", "paligemma", "--rows", "3"])
    assert capsys.readouterr().out.count("| nf4") >= 2
