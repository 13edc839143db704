"""What a checkpoint can do. The store keeps this, so that planning needs neither torch nor the network."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from featurestore.models.recipe import MOST_TOKENS
from featurestore.models.views import TOKEN_POOLINGS

VISION_SIDE = ["vision_model", "vision_tower", "visual", "connector", "multi_modal_projector"]


@dataclass(frozen=True)
class Tower:
    """One network that turns a row into states."""

    depth: int
    width: int


@dataclass(frozen=True)
class Traits:
    """A checkpoint's towers, limits and defaults."""

    towers: dict[str, Tower]  # "text" (any number of texts), "image" (one image), or "joint" (any mix)
    token_limit: int = MOST_TOKENS  # the most that the model can take
    max_tokens: int | None = None  # its default, where that is lower
    template: str = "{text}"
    image: dict[str, Any] = field(default_factory=dict)
    poolings: list[str] = field(default_factory=lambda: list(TOKEN_POOLINGS))
    default_view: str = "mean"
    unquantized: list[str] = field(default_factory=list)
    precision: str | None = None  # its default, where that doesn't follow from the hardware
    generative: bool = False
    quantization: str | None = None  # of weights that were saved quantized
    precisions: list[str] = field(default_factory=list)  # the only ones that such weights run in
    needs_image: bool = False  # whether the joint tower refuses text alone

    def tower_for(self, kinds: Sequence[str]) -> str | None:
        """The tower that takes cells of these kinds, if any does."""
        fitting = "text"
        if "image" in kinds:
            fitting = "image" if len(kinds) == 1 else "joint"
        if fitting == "text" and self.needs_image:
            return None
        return next((name for name in (fitting, "joint") if name in self.towers), None)

    def poolings_of(self, tower: str) -> list[str]:
        """One tower's poolings. An image tower that has a mean also has that of its patches alone."""
        has_patches = tower == "image" and tower in self.towers and "mean" in self.poolings
        return [*self.poolings, "patches"] if has_patches else self.poolings

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Traits":
        return replace(cls(**stored), towers={name: Tower(**tower) for name, tower in stored["towers"].items()})
