"""Qwen2.5-VL, packed. An image takes a token for each 28 × 28 pixels, and positions have three axes."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from featurestore.models.base import Picture, Prompt, Tensors
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.vlm_base import VisionLanguageModel
from featurestore.models.networks.loading import load_tokenizer
from featurestore.models.prompts.rendering import Render, renderer
from featurestore.models.recipe import CHAT
from featurestore.models.traits import Traits


class Family(VisionLanguageModel):
    # At most 1,280 tokens. The checkpoint's own limit lets one photo take 16,384, more than a row may have.
    image_defaults: ClassVar = {"max_pixels": 1280 * 28 * 28}
    vision_side: ClassVar = ["visual"]

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        traits = super().describe(checkpoint)
        return traits if _tokenizer(checkpoint).chat_template else replace(traits, template="{text}")

    def load_processor(self) -> Any:
        """Load the tokenizer in place of the processor, whose video half is of no use here."""
        tokenizer = _tokenizer(self.checkpoint)
        tokenizer.image_token = tokenizer.convert_ids_to_tokens(self.config.image_token_id)
        return tokenizer

    def image_tokens(self, pixels: Tensors) -> int:
        return int(np.prod(self._grid(pixels)))

    def image_text(self, number: int, picture: Picture) -> str:
        return self.tokenizer.image_token * picture.tokens

    def renderer(self, template: str) -> Render:
        # The chat format writes the marks around an image itself.
        start, end = ("", "") if template == CHAT else ("<|vision_start|>", "<|vision_end|>")
        return renderer(template, self.tokenizer, lambda *image: start + self.image_text(*image) + end)

    def positions(self, prompt: Prompt) -> np.ndarray:
        """Positions on three axes: text counts up on all, and an image's slots take their frame, row and column."""
        slots = np.flatnonzero(prompt.ids == self.image_token_id)
        positions = np.tile(np.arange(len(prompt.ids)), (3, 1))
        for picture in prompt.pictures:
            grid = self._grid(picture.pixels)
            mine = slots[: picture.tokens]
            slots = slots[picture.tokens :]
            positions[:, mine] = positions[0, mine[0]] + np.indices(grid).reshape(3, -1)
            positions[:, mine[-1] + 1 :] += max(grid) - picture.tokens
        return positions

    def windowed_tower(self) -> Any:
        return self.network.visual

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.text_model.layers)

    def _grid(self, pixels: Tensors) -> tuple[int, int, int]:
        frames, rows, columns = pixels["image_grid_thw"][0].tolist()
        merged = self.config.vision_config.spatial_merge_size
        return frames, rows // merged, columns // merged


def _tokenizer(checkpoint: Checkpoint) -> Any:
    """The tokenizer, with the processor's chat format if that has its own."""
    tokenizer = load_tokenizer(checkpoint)
    tokenizer.chat_template = checkpoint.json("chat_template.json").get("chat_template") or tokenizer.chat_template
    return tokenizer
