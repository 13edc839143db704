"""LLaVA 1.5, packed: a CLIP tower whose patches fill the slots of a Llama."""

from dataclasses import replace
from typing import ClassVar

import torch
import transformers

from featurestore.models.base import Picture, Tensors
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.vlm_base import VisionLanguageModel
from featurestore.models.networks.loading import pretrained
from featurestore.models.traits import Traits


class Family(VisionLanguageModel):
    vision_side: ClassVar = ["vision_tower", "multi_modal_projector"]

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        traits = super().describe(checkpoint)
        processor = pretrained(transformers.AutoProcessor, checkpoint)
        return traits if processor.chat_template else replace(traits, template="{text}")

    def image_tokens(self, pixels: Tensors) -> int:
        tower = self.config.vision_config
        keeps_class_token = self.config.vision_feature_select_strategy == "full"
        return (tower.image_size // tower.patch_size) ** 2 + keeps_class_token

    def image_text(self, number: int, picture: Picture) -> str:
        return self.processor.image_token * picture.tokens

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.text_model.layers)
