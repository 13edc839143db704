"""Any image model that transformers loads, in batches of one shape. Of a model with a decoder, the image encoder."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from featurestore.models.base import Picture, Prompt, Shown, States, Tensors, joined, shapes
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.any_model import AnyModel
from featurestore.models.families.stability import (
    checked_states,
    last_states,
    no_states_error,
    plain_image,
    steady_output,
)
from featurestore.models.networks.architecture import without_head
from featurestore.models.networks.loading import tower_of
from featurestore.models.pixels import load_image_processor, patch_count, preprocess
from featurestore.models.recipe import Recipe
from featurestore.models.traits import Traits

PROMPTS = {"input_ids", "decoder_input_ids", "input_points"}  # a network that takes these does more than encode


class Family(AnyModel):
    rows_apart = True  # whether the output has an axis for the rows

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.image_processor = load_image_processor(checkpoint, recipe.image)

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        config = cls.read_config(checkpoint)
        tower = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        return Traits({"image": tower_of(tower)}, unquantized=["head"])

    def load(self, device: torch.device) -> None:
        super().load(device)
        with self.probing("one image alone"):
            [probe] = self.prompts([[self.picture(plain_image())]])
            states = self._keep_encoder(probe)
        self.rows_apart = states.ndim > 2
        if states.ndim == 4:
            self.leading_tokens = 0
            if states.shape[1] == states.shape[2] != states.shape[3]:  # the probe is square
                self.network.register_forward_hook(_channels_first)
        steady_output(self, probe)

    def picture(self, image: Image.Image) -> Picture:
        pixels = preprocess(self.image_processor, image, self.dtype)
        return Picture(pixels, patch_count(self.config, pixels))

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        return [Prompt(pictures=tuple(row)) for row in rows]  # type: ignore[arg-type]

    def batch_key(self, prompt: Prompt) -> Hashable:
        return shapes(prompt.pictures[0].pixels) if self.rows_apart else prompt

    def inputs(self, prompts: Sequence[Prompt]) -> Tensors:
        return joined([prompt.pictures[0].pixels for prompt in prompts], self.device)

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        states = checked_states(self, self._run(prompts, bool(layers)), layers)
        return States({layer: as_positions(of_layer) for layer, of_layer in states.items()})

    def _run(self, prompts: Sequence[Prompt], with_layers: bool) -> Any:
        """Call the network with what it takes of the processor's output. The first of that is the pixels."""
        inputs = _with_aliases(self.inputs(prompts))
        first, *others = inspect.signature(self.network.forward).parameters
        pixels = inputs["pixel_values"] if "pixel_values" in inputs else inputs[first]
        named = {name: inputs[name] for name in others if name in inputs}
        return self.network(pixels, **named, output_hidden_states=with_layers)

    @torch.inference_mode()
    def _keep_encoder(self, probe: Prompt) -> torch.Tensor:
        """Keep the outermost part of the network that turns an image alone into states. Gives the probe's."""
        whole = self.network
        pixels = probe.pictures[0].pixels
        inner = [part for part in whole.modules() if isinstance(part, transformers.PreTrainedModel)]
        for part in dict.fromkeys([without_head(whole), whole.get_encoder("image"), whole.get_encoder(), *inner]):
            if _takes_only(part, pixels, is_whole=part is without_head(whole)):
                self.network = part
                if (states := last_states(self._run([probe], False))) is not None:
                    return states
        raise no_states_error(self)


def _with_aliases(pixels: Tensors) -> Tensors:
    """A processor's output, also under the names that a vision-language model's tower has for it."""
    return {name.replace("image_", prefix): pixels[name] for prefix in ("", "pixel_") for name in pixels} | pixels


def _takes_only(part: Any, pixels: Tensors, is_whole: bool) -> bool:
    """Whether a part of a network starts from the processor's output, and needs nothing else."""
    first, *others = inspect.signature(part.forward).parameters.values()
    known = set(_with_aliases(pixels))
    needed = [one.name for one in others if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD]
    prompts = PROMPTS.intersection(one.name for one in (first, *others))
    return (is_whole or first.name in known) and known.issuperset([*needed, *prompts])


def as_positions(states: torch.Tensor) -> torch.Tensor:
    """States as (rows, positions, width). A feature map's places count as positions."""
    if states.ndim == 2:
        return states[None]
    return states.flatten(2).transpose(1, 2) if states.ndim == 4 else states


def _channels_first(network: Any, inputs: Any, output: Any) -> None:
    """Give a channels-last network's feature maps the usual order of axes."""
    if "feature_maps" in output:
        output.feature_maps = tuple(one.movedim(-1, 1) for one in output.feature_maps)
        return
    shape = output.last_hidden_state.shape
    output.last_hidden_state = output.last_hidden_state.movedim(-1, 1)
    if output.get("hidden_states"):
        output.hidden_states = tuple(one.movedim(-1, 1) if one.shape == shape else one for one in output.hidden_states)
