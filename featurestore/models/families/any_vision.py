"""Any image model that transformers loads, in batches of one shape."""

from collections.abc import Hashable, Sequence

import torch
from PIL import Image

from featurestore.models.base import PaddedModel, Picture, Prompt, Shown, States, Tensors, joined, shapes, states_of
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.stability import plain_image, steady_output
from featurestore.models.loading import tower_of
from featurestore.models.pixels import load_image_processor, patch_count, preprocess
from featurestore.models.recipe import Recipe
from featurestore.models.traits import Traits


class Family(PaddedModel):
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.image_processor = load_image_processor(checkpoint, recipe.image)

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        return Traits({"image": tower_of(cls.read_config(checkpoint))}, unquantized=["head"])

    def load(self, device: torch.device) -> None:
        super().load(device)
        steady_output(self, self.prompts([[self.picture(plain_image())]])[0])

    def picture(self, image: Image.Image) -> Picture:
        pixels = preprocess(self.image_processor, image, self.dtype)
        return Picture(pixels, patch_count(self.config, pixels))

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        return [Prompt(pictures=tuple(row)) for row in rows]  # type: ignore[arg-type]

    def batch_key(self, prompt: Prompt) -> Hashable:
        return shapes(prompt.pictures[0].pixels)

    def inputs(self, prompts: Sequence[Prompt]) -> Tensors:
        return joined([prompt.pictures[0].pixels for prompt in prompts], self.device)

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        output = self.network(**self.inputs(prompts), output_hidden_states=bool(layers))
        return States({layer: as_positions(states) for layer, states in states_of(output, layers).items()})


def as_positions(states: torch.Tensor) -> torch.Tensor:
    """States as (rows, positions, width). A convolutional feature map's places count as positions."""
    return states.flatten(2).transpose(1, 2) if states.ndim == 4 else states
