"""Image preprocessing, by the checkpoint's own processor."""

from functools import partial
from typing import Any

import torch
import transformers
from PIL.Image import Image

from featurestore.errors import InputError, suggest
from featurestore.models.base import Tensors
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.loading import pretrained


def load_image_processor(checkpoint: Checkpoint, overrides: dict[str, Any], backend: str = "pil") -> Any:
    """The checkpoint's image processor, with a recipe's overrides of its settings."""
    # The default backend is torchvision, which rounds pixels otherwise. It serves only where there is no other.
    load = partial(pretrained, transformers.AutoImageProcessor, checkpoint, backend=backend)
    processor = load()
    # The loader's own options, such as which file to read, must not come in among a stored recipe's overrides.
    known = processor.valid_kwargs.__annotations__
    if unknown := sorted(set(overrides) - set(known)):
        raise InputError(f"This model has no image setting {unknown[0]!r}. {suggest(unknown[0], known)}")
    return load(**overrides) if overrides else processor


def with_pillow(processor: Any, checkpoint: Checkpoint) -> Any:
    """A processor that another library loaded, on the backend that `load_image_processor` chooses."""
    is_stock = type(processor).__module__.startswith("transformers.")
    if isinstance(processor, transformers.TorchvisionBackend) and is_stock:
        settings = processor.to_dict()
        return pretrained(transformers.AutoImageProcessor, checkpoint, processor_config=settings, backend="pil")
    if hasattr(processor, "image_processor"):
        processor.image_processor = with_pillow(processor.image_processor, checkpoint)
    return processor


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
    return max(
        1, max(tensor.numel() for tensor in pixels.values()) // (3 * (side if isinstance(side, int) else 16) ** 2)
    )
