"""PaliGemma, packed. Image and text attend to each other both ways, so rows share no prefix."""

from typing import ClassVar

import torch

from featurestore.models.base import Picture, Tensors
from featurestore.models.families.vlm_base import VisionLanguageModel
from featurestore.models.prompts.rendering import Render
from featurestore.models.recipe import CHAT


class Family(VisionLanguageModel):
    causal = False
    first_position = 1
    template = "{text}"
    adds_start_token = False  # it stands after the images
    vision_side: ClassVar = ["vision_tower", "multi_modal_projector"]

    def image_tokens(self, pixels: Tensors) -> int:
        return (self.config.vision_config.image_size // self.config.vision_config.patch_size) ** 2

    def image_text(self, number: int, picture: Picture) -> str:
        return self.processor.image_token * picture.tokens

    def renderer(self, template: str) -> Render:
        """Write images, start token, text and newline, the layout that it was trained on, whatever the template."""
        start = self.tokenizer.bos_token
        text = "{text}" if template == CHAT else template.replace("{image}", "").removeprefix(start).removesuffix("\n")
        return super().renderer(f"{{image}}{start}{text}\n")

    def blocks(self) -> list[torch.nn.Module]:
        return [*self.text_model.layers, *self.network.vision_tower.encoder.layers]
