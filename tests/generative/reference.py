"""Label likelihoods and greedy replies from plain one-row transformers calls, with each prompt written by hand."""

import json

import pytest
import torch
import transformers as tf
from PIL import Image

from tests.engine import tiny
from tests.models import tiny as presets

# One token, several, and two that start alike.
# The fixtures are as small as the tiny models need: a prompt with no labels, and five rows a split, with repeats.
small_fixtures = pytest.mark.filterwarnings(
    "ignore:The prompt never offers:featurestore.FstoreWarning",
    "ignore:Test content also stands in train:featurestore.FstoreWarning",
    r"ignore:The test has \d rows? in:featurestore.FstoreWarning",
)
WORDINGS = {"Supports": "true", "Refutes": "was taken in", "NEI": "was false"}


def saved_rows(run):
    return {row["id"]: row for row in json.loads(run.file("replies.json"))}


def shown(folder, row, column="evidence_image"):
    return Image.open(folder / row[column]).convert("RGB"), f"{row['claim']} near {row['evidence']} true"


class Plain:
    """`form` is the whole prompt around {text}; `gap` is what stands between it and the answer."""

    def __init__(self, folder, form, gap, sees=False, **image):
        self.folder = folder
        self.form = form
        self.gap = gap
        self.sees = sees
        self.image = image
        loader = tf.AutoModelForImageTextToText if sees else tf.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
        self.tokenizer = tf.AutoTokenizer.from_pretrained(folder)

    def inputs(self, image, text, answer=""):
        text = self.form.format(text=text) + (answer and self.gap + answer)
        if not self.sees:
            return self.tokenizer(text, add_special_tokens=False, return_tensors="pt")
        return self.processor()(text=[text], images=[[image]], return_tensors="pt")

    def processor(self):
        processor = tf.AutoProcessor.from_pretrained(self.folder)
        processor.image_processor = tf.AutoImageProcessor.from_pretrained(self.folder, backend="pil", **self.image)
        return processor

    @torch.inference_mode()
    def likelihood(self, image, text, answer):
        start = self.inputs(image, text)["input_ids"].shape[1]
        whole = self.inputs(image, text, answer)
        logits = self.model(**whole).logits[0, start - 1 : -1]
        return float(logits.log_softmax(-1).gather(1, whole["input_ids"][0, start:, None]).sum())

    @torch.inference_mode()
    def reply(self, image, text, most):
        inputs = self.inputs(image, text)
        ids = self.model.generate(**inputs, max_new_tokens=most, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        ends = (self.model.generation_config.eos_token_id, self.tokenizer.eos_token_id)
        end = next((at for at, token in enumerate(ids.tolist()) if token in ends), most)
        return self.tokenizer.decode(ids[:end], skip_special_tokens=True)


class PaliGemma(Plain):
    def inputs(self, image, text, answer=""):
        inputs = self.processor()(images=[image], text=[f"<image>{text}"], suffix=answer or None, return_tensors="pt")
        kept = slice(-1 if answer else None)  # the processor ends a suffix with the end token
        by_token = {name: inputs[name][:, kept] for name in ("input_ids", "token_type_ids", "attention_mask")}
        return by_token | {"pixel_values": inputs["pixel_values"]}


class Qwen25(Plain):
    def inputs(self, image, text, answer=""):
        pixels = tf.Qwen2VLImageProcessorPil()([image], return_tensors="pt")
        slots = "<|image_pad|>" * (int(pixels["image_grid_thw"].prod()) // 4)
        ids = self.tokenizer(self.form.format(text=f"<|vision_start|>{slots}<|vision_end|>{text}") + answer)[
            "input_ids"
        ]
        ids = torch.tensor([ids])
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.model.config.image_token_id).long(), **pixels}


IDEFICS = "User:<image>{text}<end_of_utterance>\nAssistant:"
WHOLE = dict(do_image_splitting=False)
REFERENCES = {
    "llama": lambda: Plain(tiny.checkpoint("llama"), "<s>User: {text}<end_of_utterance>\nAssistant:", " "),
    "gpt2": lambda: Plain(tiny.checkpoint("gpt2"), "{text}\nAnswer:", " "),
    "mistral": lambda: Plain(presets.checkpoint("mistral"), "<s>[INST] {text} [/INST]", " "),
    "gemma": lambda: Plain(presets.checkpoint("gemma"), "<bos>{text}\nAnswer:", " "),
    "idefics3": lambda: Plain(tiny.checkpoint("idefics3"), f"<s>{IDEFICS}", " ", True, **WHOLE),
    "idefics2": lambda: Plain(
        presets.checkpoint("idefics2"), IDEFICS, " ", True, size={"longest_edge": 448, "shortest_edge": 378}, **WHOLE
    ),
    "paligemma": lambda: PaliGemma(presets.checkpoint("paligemma"), "", "", True),
    "qwen2.5-vl": lambda: Qwen25(
        presets.checkpoint("qwen2.5-vl"), "<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n", "", True
    ),
    "unpacked": lambda: Plain(tiny.checkpoint("tiny-llava"), IDEFICS, " ", True),
    "llava": lambda: Plain(presets.checkpoint("llava"), "USER: <image>\n{text} ASSISTANT:", " ", True),
}
