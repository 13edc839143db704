"""Image preprocessing, by the checkpoint's own processor."""

from typing import Any

import torch
import transformers
from PIL.Image import Image

from featurestore.models.base import Tensors
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.loading import pretrained


def load_image_processor(checkpoint: Checkpoint, overrides: dict[str, Any]) -> Any:
    # Pillow is named, or vectors would change when torchvision is installed.
    return pretrained(transformers.AutoImageProcessor, checkpoint, backend="pil", **overrides)


def preprocess(processor: Any, image: Image, dtype: torch.dtype) -> Tensors:
    return in_dtype(processor(images=[image], return_tensors="pt"), dtype)


def in_dtype(tensors: Any, dtype: torch.dtype) -> Tensors:
    """The tensors among a processor's outputs, with the floating ones in the network's type."""
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
        if torch.is_tensor(tensor)
    }


def patch_count(config: Any, pixels: Tensors) -> int:
    """About how many positions an image tower computes; this only sizes batches."""
    side = getattr(config, "patch_size", None)
    return max(1, pixels["pixel_values"].numel() // (3 * (side if isinstance(side, int) else 16) ** 2))
