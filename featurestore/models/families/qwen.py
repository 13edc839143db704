"""The original Qwen-7B and Qwen-VL, plain or GPTQ, packed."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from PIL.Image import Image, Resampling

from featurestore.errors import ModelError
from featurestore.models.base import PackedModel, Picture, Prompt, Shown, joined
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.loading import load_network, tower_of
from featurestore.models.pixels import preprocess
from featurestore.models.precision import default_precision
from featurestore.models.prompts.rendering import renderer
from featurestore.models.qwen.config import read_config
from featurestore.models.qwen.network import NTK_ALPHA, QwenNetwork, ntk_alpha
from featurestore.models.qwen.tensors import read_tensors
from featurestore.models.qwen.tokenizer import CHATML, QwenPrompter, QwenTokenizer
from featurestore.models.qwen.vision import slot_count
from featurestore.models.recipe import CHAT, Recipe
from featurestore.models.traits import Traits


class Family(PackedModel):
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        visual = self.config.visual
        self.tokenizer = QwenTokenizer(checkpoint, with_images=bool(visual))
        render = renderer(CHATML if recipe.template == CHAT else recipe.template, None, self.image_text)
        self.prompter = QwenPrompter(self.tokenizer, render, recipe.max_tokens)
        if recipe.image:
            raise ModelError("Qwen's image preprocessing is fixed. Remove `image` from the preset.")
        if visual:
            if visual["image_start_id"] != self.tokenizer.special["<img>"]:
                raise ModelError(f"The qwen.tiktoken in {checkpoint.source} doesn't match its config. Fetch it again.")
            self.image_token_id = self.tokenizer.special["<imgpad>"]
            square = {"height": visual["image_size"], "width": visual["image_size"]}
            self.image_processor = transformers.CLIPImageProcessorPil(
                size=square, resample=Resampling.BICUBIC, do_center_crop=False
            )

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Any:
        return read_config(checkpoint)

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        config = cls.read_config(checkpoint)
        tower = tower_of(config)
        group = config.gptq_group_size
        return Traits(
            {"joint" if config.visual else "text": tower},
            token_limit=config.max_position_embeddings,
            unquantized=["visual"] if config.visual else [],
            precision="fp16" if group else default_precision(tower),
            generative=True,
            quantization=f"GPTQ, 4 bits in groups of {group}, as published" if group else None,
            precisions=["fp16", "bf16", "fp32"] if group else [],
        )

    def load(self, device: torch.device) -> None:
        self.device = device
        self.config.with_head = self.with_head
        self.network = load_network(
            self.checkpoint, self.config, self.recipe, device, QwenNetwork, read_tensors, self.depth
        )
        if self.with_head:
            self.generator = self.network
            tokenizer = self.tokenizer
            self.generator.generation_config.update(
                eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id], pad_token_id=tokenizer.pad_token_id
            )

    @property
    def text_model(self) -> Any:
        return self.network.model

    def image_text(self, number: int, picture: Picture) -> str:
        return f"Picture {number}: <img>{'<imgpad>' * picture.tokens}</img>\n"

    def picture(self, image: Image) -> Picture:
        return Picture(preprocess(self.image_processor, image, self.dtype), slot_count(self.config.visual))

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        return self.prompter(rows)

    def batch_key(self, prompt: Prompt) -> Hashable:
        return ntk_alpha(self.config, len(prompt.ids))

    @contextmanager
    def fixed_batch_key(self, batch_key: Any) -> Iterator[None]:
        token = NTK_ALPHA.set(batch_key)
        try:
            yield
        finally:
            NTK_ALPHA.reset(token)

    def encode_images(self, pictures: Sequence[Picture]) -> Sequence[torch.Tensor]:
        return self.network.visual(**joined([picture.pixels for picture in pictures], self.device)).unbind()

    def blocks(self) -> list[torch.nn.Module]:
        return [*self.text_model.layers, *(self.network.visual.layers if self.config.visual else ())]
