"""What people use today: a transformers loop with length-sorted padded batches, sentence-transformers, vLLM."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
import transformers as tf
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from featurestore.engine.rows.prepare import ahead
from featurestore.models.base import Picture, joined
from featurestore.models.precision import compute_dtype
from featurestore.models.prompts.template import fill
from featurestore.models.settings import ModelSettings
from featurestore.util.host import usable_cores


class Row(NamedTuple):
    images: tuple[str, ...]
    text: str


def text_parts(row: Row) -> list[dict[str, str]]:
    """A row's text, if it has one, as the content of a chat message."""
    return [{"type": "text", "text": row.text}] if row.text else []


def photo(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


class Peer:
    """Given fstore's checkpoint, prompt, image size, length limit and precision. FP8 and int8 meet bf16."""

    name: str
    batches_itself = False

    def __init__(self, settings: ModelSettings, device: torch.device) -> None:
        self.settings = settings
        self.recipe = settings.recipe
        self.device = device
        self.folder = str(settings.checkpoint().folder)
        self.dtype = compute_dtype(settings.recipe.precision)
        self.options = {"dtype": self.dtype, "device_map": device}
        if self.recipe.precision == "nf4":
            self.options["quantization_config"] = tf.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=self.dtype,
                llm_int8_skip_modules=[f".*{name}" for name in self.recipe.unquantized],
            )
        started = time.perf_counter()
        self.load()
        self.load_seconds = time.perf_counter() - started

    def load(self) -> None:
        raise NotImplementedError

    def lengths(self, rows: list[Row]) -> np.ndarray:
        return np.array([len(row.text) for row in rows])

    def embed(self, rows: list[Row], batch_size: int) -> np.ndarray:
        raise NotImplementedError

    def attentions(self) -> list[str]:
        """The attention implementations to try, the likeliest first."""
        if self.device.type == "cpu":
            return ["sdpa", "eager"]
        has_flash = self.dtype != torch.float32 and tf.utils.is_flash_attn_2_available()
        return ["flash_attention_2", "sdpa"] if has_flash else ["sdpa"]

    def attend_by(self, implementation: str) -> None:
        self.network.set_attn_implementation(implementation)

    def close(self) -> None:
        """Give back what dropping the peer would not."""


class Loop(Peer):
    name = "transformers loop"

    def load(self) -> None:
        self.network = tf.AutoModel.from_pretrained(self.folder, **self.options).eval()
        self.processor = tf.AutoProcessor.from_pretrained(self.folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        if hasattr(self.processor, "image_processor"):
            self.processor.image_processor = tf.AutoImageProcessor.from_pretrained(self.folder, **self.recipe.image)

    def lengths(self, rows: list[Row]) -> np.ndarray:
        ids = self.tokenizer([row.text for row in rows], verbose=False)["input_ids"]
        return np.array([min(len(row), self.recipe.max_tokens) for row in ids])

    @torch.inference_mode()
    def embed(self, rows: list[Row], batch_size: int) -> np.ndarray:
        order = np.argsort(-self.lengths(rows), kind="stable")
        batches = [[rows[index] for index in order[at : at + batch_size]] for at in range(0, len(rows), batch_size)]
        vectors = torch.cat([self.forward(inputs) for inputs in self._prepared(batches)]).cpu().numpy()
        return vectors[np.argsort(order)]

    def _prepared(self, batches):
        """A GPU gets its batches from threads that work ahead. On a CPU they would only take its cores."""
        if self.device.type == "cpu":
            yield from map(self.prepare, batches)
            return
        self.prepare(batches[0][:1])  # a tokenizer's settings must not change while threads share it
        with ThreadPoolExecutor(usable_cores()) as pool:
            yield from ahead(pool, self.prepare, batches, depth=usable_cores())

    def prepare(self, rows: list[Row]):
        images = [[photo(path) for path in row.images] for row in rows] if rows[0].images else None
        if "joint" in self.settings.traits.towers:
            parts = [[{"type": "image"} for _ in row.images] + text_parts(row) for row in rows]
            turns = [[{"role": "user", "content": content}] for content in parts]
            texts = self.processor.apply_chat_template(turns, add_generation_prompt=True)
            return self.processor(text=texts, images=images, padding=True, return_tensors="pt")
        if images:
            return self.processor.image_processor([image for [image] in images], return_tensors="pt")
        texts = [fill(self.recipe.template, row.text) for row in rows]
        padding = "max_length" if self.network.config.model_type == "siglip" else True
        limit = {"truncation": True, "max_length": self.recipe.max_tokens}
        return self.tokenizer(texts, padding=padding, return_tensors="pt", **limit)

    def forward(self, inputs) -> torch.Tensor:
        inputs = inputs.to(self.device)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].to(self.dtype)
        if hasattr(self.network, "logit_scale"):
            tower = self.network.text_model if "input_ids" in inputs else self.network.vision_model
            return tower(**inputs).last_hidden_state.mean(1, dtype=torch.float32)
        return masked_mean(self.network(**inputs, use_cache=False).last_hidden_state, inputs["attention_mask"])


class PromptedLoop(Loop):
    """With fstore's prompts, since PaliGemma's processor needs an image, and Qwen2.5-VL's needs torchvision."""

    def load(self) -> None:
        self.model = self.settings.open()
        self.network = tf.AutoModel.from_pretrained(self.folder, **self.options).eval()

    def lengths(self, rows: list[Row]) -> np.ndarray:
        return np.array([len(prompt.ids) for prompt in self.model.prompts([[row.text] for row in rows])])

    def prepare(self, rows: list[Row]):
        pictures = [[self.model.picture(photo(path)) for path in row.images] for row in rows]
        return self.model.prompts([[*shown, row.text] for shown, row in zip(pictures, rows, strict=True)])

    def forward(self, prompts) -> torch.Tensor:
        rows = [torch.from_numpy(prompt.ids) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(self.device)
        pictures = [picture for prompt in prompts for picture in prompt.pictures]
        mask = ids >= 0
        return masked_mean(self.states(ids, pictures, attention_mask=mask.long(), use_cache=False), mask)

    def states(self, ids: torch.Tensor, pictures: list[Picture], **inputs) -> torch.Tensor:
        inputs |= joined([picture.pixels for picture in pictures], self.device) if pictures else {}
        if self.recipe.family == "paligemma":
            inputs["token_type_ids"] = torch.zeros_like(ids)
        else:
            inputs["mm_token_type_ids"] = (ids == self.model.image_token_id).int()
        return self.network(input_ids=ids.clamp(min=0), **inputs).last_hidden_state


class QwenLoop(PromptedLoop):
    """Qwen's own code no longer runs on transformers, so this loop runs the stock layers that fstore maps it onto."""

    def load(self) -> None:
        self.model = self.settings.open()
        self.model.load(self.device)
        self.network = self.model.text_model

    def states(self, ids: torch.Tensor, pictures: list[Picture], **inputs) -> torch.Tensor:
        embeddings = self.network.get_input_embeddings()(ids.clamp(min=0))
        if pictures:
            embeddings[ids == self.model.image_token_id] = torch.cat(self.model.encode_images(pictures))
        return self.network(inputs_embeds=embeddings, **inputs).last_hidden_state


def masked_mean(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (states * mask[..., None]).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)


class SentenceTransformers(Peer):
    name = "sentence-transformers"
    pads_siglip = True  # left alone it doesn't, and a text's vector then depends on the longest text in its batch

    def load(self) -> None:
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        traits = self.settings.traits
        options = {"model_kwargs": self.options, "processor_kwargs": self.recipe.image}
        if list(traits.towers) == ["text"] and traits.generative:
            # Left alone, it would wrap each text in the chat format, which is more work than fstore does.
            bare = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
            first = modules.Transformer(
                self.folder, modality_config=bare, module_output_name="token_embeddings", **options
            )
            steps = [first, modules.Pooling(first.get_embedding_dimension())]
            self.pipeline = SentenceTransformer(modules=steps, device=str(self.device))
        else:
            self.pipeline = SentenceTransformer(self.folder, **options)
        self.pipeline.tokenizer.pad_token = self.pipeline.tokenizer.pad_token or self.pipeline.tokenizer.eos_token
        self.pipeline.max_seq_length = self.recipe.max_tokens
        if "joint" in traits.towers:
            self.pipeline[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
        if self.pads_siglip and self.pipeline[0].auto_model.config.model_type == "siglip":
            self.pipeline[0].processing_kwargs = {"text": {"padding": "max_length"}}
        self.network = self.pipeline[0].auto_model
        self.network.config.get_text_config().use_cache = False

    def embed(self, rows: list[Row], batch_size: int) -> np.ndarray:
        return self.pipeline.encode([self._shown(row) for row in rows], batch_size=batch_size, show_progress_bar=False)

    def attend_by(self, implementation: str) -> None:
        super().attend_by(implementation)
        self.pipeline[0].unpad_inputs = None  # it then looks again, and under flash attention leaves out all padding

    def _shown(self, row: Row):
        if "joint" not in self.settings.traits.towers:
            return photo(row.images[0]) if row.images else fill(self.recipe.template, row.text)
        parts = [{"type": "image", "image": photo(path)} for path in row.images]
        return [{"role": "user", "content": parts + text_parts(row)}]


class UnpaddedSentences(SentenceTransformers):
    pads_siglip = False


class Vllm(Peer):
    """vLLM's pooling runner, for language models. It packs and batches by itself."""

    name = "vLLM"
    batches_itself = True

    def load(self) -> None:
        os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
        from vllm import LLM
        from vllm.config import PoolerConfig

        self.model = self.settings.open()
        self.engine = LLM(
            self.folder,
            runner="pooling",
            convert="embed",
            pooler_config=PoolerConfig(pooling_type="MEAN"),
            hf_overrides={"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self.model.config.model_type]]},
            dtype=str(self.dtype).removeprefix("torch."),
            quantization="bitsandbytes" if self.recipe.precision == "nf4" else None,
            max_model_len=self.recipe.max_tokens + 1,
            enable_prefix_caching=False,  # a mean needs every token's state
        )

    def attentions(self) -> list[str]:
        return ["its own attention"]

    def attend_by(self, implementation: str) -> None:
        pass

    def embed(self, rows: list[Row], batch_size: int) -> np.ndarray:
        prompts = [{"prompt_token_ids": each.ids.tolist()} for each in self.model.prompts([[row.text] for row in rows])]
        return np.array([each.outputs.embedding for each in self.engine.embed(prompts, use_tqdm=False)])

    def close(self) -> None:
        self.engine.llm_engine.engine_core.shutdown()  # its model lives in a process of its own


def peers_of(settings: ModelSettings, device: torch.device) -> tuple[type[Peer], ...]:
    """The loop; sentence-transformers where it loads the model; and on a card vLLM, if it is installed."""
    own_loops = {"qwen": QwenLoop, "paligemma": PromptedLoop, "qwen2_5_vl": PromptedLoop}
    family = settings.recipe.family
    if family in own_loops:
        return (own_loops[family],)
    if family == "decoder" and device.type == "cuda" and find_spec("vllm"):
        return Loop, SentenceTransformers, Vllm
    return Loop, SentenceTransformers
