"""Qwen3-VL, packed. An image takes a token for each 32 × 32 pixels, and its features also enter the first layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from featurestore.models.base import Picture, joined
from featurestore.models.families import qwen2_5_vl


class Family(qwen2_5_vl.Family):
    image_defaults: ClassVar = {"max_pixels": 1280 * 32 * 32}

    def encode_images(self, pictures: Sequence[Picture]) -> Sequence[torch.Tensor]:
        """Each picture's features as (slots, levels, width): those for the embeddings, then those for each layer."""
        output = self.network.get_image_features(**joined([picture.pixels for picture in pictures], self.device))
        return [torch.stack(levels, 1) for levels in zip(output.pooler_output, *output.deepstack_features, strict=True)]

    def place_images(self, embeddings: torch.Tensor, slots: torch.Tensor, features: torch.Tensor) -> dict[str, Any]:
        first, *deeper = features.unbind(1)
        super().place_images(embeddings, slots, first)
        is_slot = torch.zeros_like(embeddings[..., 0], dtype=torch.bool)
        is_slot[slots] = True
        return {"visual_pos_masks": torch.atleast_2d(is_slot), "deepstack_visual_embeds": deeper}
