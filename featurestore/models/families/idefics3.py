"""Idefics3 and SmolVLM, packed, with each image as one tile."""

from typing import Any, ClassVar

import torch

from featurestore.errors import InputError
from featurestore.models.base import Picture, Tensors
from featurestore.models.families.vlm_base import VisionLanguageModel


class Family(VisionLanguageModel):
    image_defaults: ClassVar = {"do_image_splitting": False}
    vision_side: ClassVar = ["vision_model", "connector"]

    @property
    def text_model(self) -> Any:
        return self.network.text_model

    def image_tokens(self, pixels: Tensors) -> int:
        if pixels["pixel_values"].shape[1] > 1:
            raise InputError("This family shows each image as one tile. Remove do_image_splitting from the preset.")
        return self.processor.image_seq_len

    def image_text(self, number: int, picture: Picture) -> str:
        return self.processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, image_idx=0)

    def blocks(self) -> list[torch.nn.Module]:
        return [*self.text_model.layers, *self.network.vision_model.encoder.layers]
