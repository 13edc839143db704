"""Image preprocessing, by the checkpoint's own processor."""

from functools import partial
from typing import Any

import torch
import transformers
from PIL.Image import Image

from featurestore.errors import InputError, suggest
from featurestore.models.base import Tensors
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.loading import pretrained


def load_image_processor(checkpoint: Checkpoint, overrides: dict[str, Any]) -> Any:
    """The checkpoint's image processor, with a recipe's overrides of its settings."""
    # Pillow is named, or vectors would change when torchvision is installed.
    load = partial(pretrained, transformers.AutoImageProcessor, checkpoint, backend="pil")
    processor = load()
    # The loader's own options, such as which file to read, must not come in among a stored recipe's overrides.
    known = processor.valid_kwargs.__annotations__
    if unknown := sorted(set(overrides) - set(known)):
        raise InputError(f"This model has no image setting {unknown[0]!r}. {suggest(unknown[0], known)}")
    return load(**overrides) if overrides else processor


def preprocess(processor: Any, image: Image, dtype: torch.dtype) -> Tensors:
    """One image as the tensors that the network takes."""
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
