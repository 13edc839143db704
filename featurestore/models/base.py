"""What the engine asks of a model family."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image

from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.architecture import count_leading_tokens
from featurestore.models.networks.loading import load_config, load_network
from featurestore.models.precision import compute_dtype
from featurestore.models.prompts.prompt import Picture as Picture
from featurestore.models.prompts.prompt import Prompt as Prompt
from featurestore.models.prompts.prompt import Shown as Shown
from featurestore.models.recipe import Recipe
from featurestore.models.traits import Traits
from featurestore.util.runtimes.devices import to_device

Tensors = dict[str, torch.Tensor]


@dataclass
class States:
    """A network's output: (rows, positions, width) for each layer asked for, with the output under None."""

    layers: dict[int | None, torch.Tensor]
    lengths: Sequence[int] | None = None  # the real positions of each row, where rows are padded on the right
    vectors: Tensors = field(default_factory=dict)  # views that the model pools itself


class Model(ABC):
    """A checkpoint under a recipe. Preparing rows needs no weights and is safe on any thread."""

    network: Any
    device = torch.device("cpu")
    thread_safe = False  # whether two batches may be in the network at once
    sentence_head: Any = None  # a sentence-transformers pipeline: (states, mask) -> vectors
    depth: int | None = None  # set before `load`: the layer to stop after, which leaves the output meaningless
    with_head = False
    generator: Any = None  # after `load_with_head`: transformers' model with the LM head, sharing `network`'s weights

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        self.checkpoint = checkpoint
        self.recipe = recipe
        self.config = self.read_config(checkpoint)
        self.dtype = compute_dtype(recipe.precision)

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Any:
        """The checkpoint's config, in the form that the network is built from."""
        return load_config(checkpoint)

    @classmethod
    @abstractmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        """What the checkpoint can do, and its defaults, without loading its weights."""

    def load(self, device: torch.device) -> None:
        """Put the weights on a device, in the recipe's precision."""
        self.device = device
        if self.with_head:
            takes_images = hasattr(self.config, "vision_config")
            loader = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
            self.generator = load_network(self.checkpoint, self.config, self.recipe, device, loader)
            self.network = self.generator.base_model
        else:
            loader = self.network_class()
            self.network = load_network(self.checkpoint, self.config, self.recipe, device, loader, depth=self.depth)

    def network_class(self) -> Any:
        """The class of transformers that loads the weights."""
        return transformers.AutoModel

    @cached_property
    def leading_tokens(self) -> int:
        """How many class and register tokens stand before an image's patches."""
        return count_leading_tokens(self.checkpoint, self.config, self.network_class())

    def load_with_head(self, device: torch.device) -> Any:
        """Load a generative model so that it can also score and write text. Gives `generator`."""
        self.with_head = True
        self.load(device)
        return self.generator

    def picture(self, image: Image) -> Picture:
        """Preprocess an image. Only models that take images have this."""
        raise NotImplementedError

    @abstractmethod
    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        """Turn rows into prompts within the recipe's length limit."""

    def with_limit(self, max_tokens: int) -> "Model":
        """A copy that prepares prompts of up to so many tokens, which need not fit the network."""
        other: Any = copy.copy(self)
        other.recipe = replace(self.recipe, max_tokens=max_tokens)
        if hasattr(self, "prompter"):
            other.prompter = copy.copy(self.prompter)
            other.prompter.max_tokens = max_tokens
        return other

    def excerpt(self, prompt: Prompt, kept: np.ndarray) -> Prompt:
        """A prompt of `with_limit`, with only the tokens at these positions."""
        return replace(prompt, ids=prompt.ids[kept])

    def batch_key(self, prompt: Prompt) -> Hashable:
        """What two prompts must have in common to share a batch."""
        return None

    def blocks(self) -> list[Any]:
        """The repeated layers, where a test shows that the engine may compile them and swap their kernels."""
        return []


class PaddedModel(Model):
    """Runs rows side by side, padded on the right."""

    @abstractmethod
    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        """Run one batch, and give its output and the states of `layers`."""

    def padded(self, rows: Sequence[np.ndarray], fill: int = 0) -> torch.Tensor:
        """Rows of ids as one tensor on the device, padded on the right."""
        out = np.full((len(rows), max(map(len, rows))), fill, np.int64)
        for line, row in zip(out, rows, strict=True):
            line[: len(row)] = row
        return to_device(out, self.device)

    def mask(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        """The attention mask of a padded batch."""
        return self.padded([np.ones_like(prompt.ids) for prompt in prompts])


class PackedModel(Model):
    """Runs rows end to end in one sequence, under the engine's attention function."""

    thread_safe = True
    causal = True
    image_token_id: int | None = None
    first_position = 0
    residual_dtype: torch.dtype  # of the embeddings that the text model takes, once it is loaded

    @property
    def text_model(self) -> Any:
        """The part of the network that takes `inputs_embeds` and `position_ids`."""
        return self.network

    def positions(self, prompt: Prompt) -> np.ndarray:
        """Each token's position, along the last axis."""
        return np.arange(self.first_position, self.first_position + len(prompt.ids))

    def encode_images(self, pictures: Sequence[Picture]) -> Sequence[torch.Tensor]:
        """The vectors that fill each picture's slots. The pictures are of one shape."""
        raise NotImplementedError

    def place_images(self, embeddings: torch.Tensor, slots: torch.Tensor, features: torch.Tensor) -> dict[str, Any]:
        """Write image features into the embeddings' slots. Gives whatever else the text model must be told of them."""
        embeddings[slots] = features.to(embeddings.dtype)
        return {}

    def fixed_batch_key(self, batch_key: Hashable) -> AbstractContextManager[object]:
        """Make the text model treat every row as having this batch key, however long its answer grows."""
        return nullcontext()

    def windowed_tower(self) -> Any:
        """An image tower that attends within windows, and describes them to flash attention, if it has one."""
        return None

    def forward(
        self,
        embeddings: torch.Tensor,
        positions: torch.Tensor,
        layers: Sequence[int],
        batch_key: Hashable,
        **attention: Any,
    ) -> States:
        """Run the text model on one sequence. `attention` holds a `pack` and perhaps a `cache`, or else a mask."""
        with self.fixed_batch_key(batch_key):
            output = self.text_model(
                inputs_embeds=embeddings[None],
                position_ids=positions.unsqueeze(-2),
                output_hidden_states=list(layers) or False,
                use_cache=attention.get("cache") is not None,
                **attention,
            )
        return States(states_of(output, layers))


def states_of(output: Any, layers: Sequence[int]) -> dict[int | None, torch.Tensor]:
    """The states of `layers` in a transformers output, with the last hidden state under None."""
    return {None: output.last_hidden_state} | {layer: output.hidden_states[layer] for layer in layers}


def joined(rows: Sequence[Tensors], device: torch.device) -> Tensors:
    """One batch on the device, from tensors that each have a leading batch axis."""
    return {name: torch.cat([row[name].to(device, non_blocking=True) for row in rows]) for name in rows[0]}


def shapes(tensors: Tensors) -> Hashable:
    """A batch key that is equal for tensors of equal names and shapes."""
    return tuple((name, *tensor.shape) for name, tensor in tensors.items())
