"""Idefics2, packed. Each image is encoded at its own size, never padded to another's."""

import re
from typing import Any, ClassVar

import torch

from featurestore.models.base import Picture, Shown, Tensors
from featurestore.models.families.vlm_base import VisionLanguageModel
from featurestore.models.prompts.rendering import Render


class Family(VisionLanguageModel):
    image_defaults: ClassVar = {"do_image_splitting": False, "size": {"longest_edge": 448, "shortest_edge": 378}}
    vision_side: ClassVar = ["vision_model", "connector"]

    @property
    def text_model(self) -> Any:
        return self.network.text_model

    def image_tokens(self, pixels: Tensors) -> int:
        return pixels["pixel_values"].shape[1] * self.config.perceiver_config.resampler_n_latents

    def image_text(self, number: int, picture: Picture) -> str:
        tiles = picture.pixels["pixel_values"].shape[1]
        border = self.processor.fake_image_token
        return border + (self.processor.image_token * (picture.tokens // tiles) + border) * tiles

    def renderer(self, template: str) -> Render:
        plain = super().renderer(template)
        border = self.processor.fake_image_token
        ending = self.processor.image_token + border
        touching = re.compile(rf"{re.escape(ending)}(?=[^\s<])")

        def render(row: Shown) -> str:
            """Write a row as the processor does: adjacent images share a border, and a space precedes a word."""
            return touching.sub(f"{ending} ", plain(row).replace(ending + border, ending))

        return render

    def blocks(self) -> list[torch.nn.Module]:
        return [*self.text_model.layers, *self.network.vision_model.encoder.layers]
