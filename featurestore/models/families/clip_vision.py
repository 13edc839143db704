"""The image tower of a CLIP checkpoint, with its projection and without the text tower."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from featurestore.errors import ModelError
from featurestore.models.base import Prompt, States, states_of
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families import any_vision
from featurestore.models.networks.loading import load_network
from featurestore.models.traits import Traits


class Family(any_vision.Family):
    thread_safe = True

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Any:
        config = super().read_config(checkpoint)
        if config.model_type == "clip_vision_model":
            return config
        if config.model_type != "clip":
            raise ModelError(f"images_only is for CLIP checkpoints, and {checkpoint.source} is {config.model_type}.")
        # The tower's own copy of this field often holds a default that the weights don't have.
        config.vision_config.projection_dim = config.projection_dim
        return config.vision_config

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        traits = super().describe(checkpoint)
        return replace(traits, poolings=[*traits.poolings, "projected"], unquantized=["visual_projection"])

    def load(self, device: torch.device) -> None:
        self.device = device
        tower = transformers.CLIPVisionModelWithProjection
        self.network = load_network(self.checkpoint, self.config, self.recipe, device, tower, depth=self.depth)

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        output = self.network(**self.inputs(prompts), output_hidden_states=bool(layers))
        return States(states_of(output, layers), vectors={"projected": output.image_embeds})

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.network.vision_model.encoder.layers)
