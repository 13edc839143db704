"""Llama-like language models, packed."""

import torch

from featurestore.models.base import PackedModel
from featurestore.models.text import TextModel


class Family(TextModel, PackedModel):
    def blocks(self) -> list[torch.nn.Module]:
        return list(self.text_model.layers)
