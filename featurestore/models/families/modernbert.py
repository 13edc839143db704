"""ModernBERT, packed. Most of its layers attend within a window on both sides."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from featurestore.models.base import PackedModel, States
from featurestore.models.families.text_base import TextModel


class Family(TextModel, PackedModel):
    causal = False

    def forward(
        self,
        embeddings: torch.Tensor,
        positions: torch.Tensor,
        layers: Sequence[int],
        batch_key: Hashable,
        **attention: Any,
    ) -> States:
        attention.pop("attention_mask", None)  # a lone row needs none, and one that is given replaces the window's
        return super().forward(embeddings, positions, layers, batch_key, **attention)

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.network.layers)
