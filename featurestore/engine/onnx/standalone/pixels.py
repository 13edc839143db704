"""Pixels for an image graph: what the usual image processors do, in Pillow and NumPy."""

from typing import TYPE_CHECKING

import msgspec
import numpy as np

from featurestore.datasets import limits
from featurestore.datasets.cells import UnreadableImage

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageSteps(msgspec.Struct, frozen=True):
    """Resize, crop the centre, scale and normalize. Packaging checks it against the model's own processor."""

    size: tuple[int, int] | int  # height and width, or the length of the shorter side
    resample: int
    crop: tuple[int, int] | None  # height and width
    scale: float
    mean: list[float]
    deviation: list[float]

    def __call__(self, image: "Image") -> np.ndarray:
        """An RGB image as float32, channels first."""
        height, width = self._resized(image.height, image.width)
        if height * width > limits.IMAGE_PIXELS:
            raise UnreadableImage(f"the image is so thin that resizing would pass {limits.IMAGE_PIXELS:,} pixels")
        image = image.resize((width, height), self.resample)
        if self.crop:
            top = (height - self.crop[0]) // 2
            left = (width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        scaled = (np.asarray(image, np.float64) * self.scale).astype(np.float32)
        normalized = (scaled - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)
        return normalized.transpose(2, 0, 1)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        longer = int(self.size * max(height, width) / min(height, width))
        return (longer, self.size) if width <= height else (self.size, longer)
