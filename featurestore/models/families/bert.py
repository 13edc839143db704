"""BERT and RoBERTa encoders, packed."""

import torch

from featurestore.models.base import PackedModel
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.text_base import TextModel
from featurestore.models.recipe import Recipe


class Family(TextModel, PackedModel):
    causal = False

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.first_position = 0 if self.config.model_type == "bert" else self.config.pad_token_id + 1

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.network.pooler = None

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.network.encoder.layer)
