"""A row as a network takes it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


@dataclass(eq=False)
class Picture:
    """A preprocessed image. Every prompt that shows the image holds this one object."""

    pixels: "dict[str, torch.Tensor]"  # each with a leading batch axis
    tokens: int  # the positions that it takes in a prompt
    original: "Image | None" = None  # only for processors that need the text and the image together
    features: "torch.Tensor | None" = None  # the vision tower's output, once computed
    lock: threading.Lock = field(default_factory=threading.Lock)


Shown = Sequence[str | Picture]  # a row's cells, in order


@dataclass(eq=False)
class Prompt:
    """One row, ready for the network."""

    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    pictures: tuple[Picture, ...] = ()
    truncated: bool = False
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else the family's `forward` needs
    counted: tuple[int, int] | None = None  # in a window of a long text: the span of tokens that the row's mean takes

    @property
    def tokens(self) -> int:
        return len(self.ids) or sum(picture.tokens for picture in self.pictures)
