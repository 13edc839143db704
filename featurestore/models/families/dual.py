"""CLIP, SigLIP and their like: a text tower and an image tower that project into one space."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from featurestore.models.base import (
    Model,
    PaddedModel,
    Picture,
    Prompt,
    Shown,
    States,
    Tensors,
    joined,
    shapes,
)
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.any_vision import as_positions
from featurestore.models.families.stability import checked_states
from featurestore.models.networks.architecture import network_class, token_limit
from featurestore.models.networks.loading import load_tokenizer, skeleton, tower_of
from featurestore.models.pixels import load_image_processor, patch_count, preprocess
from featurestore.models.prompts.prompter import Prompter
from featurestore.models.prompts.rendering import renderer
from featurestore.models.recipe import Recipe
from featurestore.models.traits import Traits
from featurestore.models.views import TOKEN_POOLINGS


class Family(PaddedModel):
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.image_processor = load_image_processor(checkpoint, recipe.image)
        self.thread_safe = self.config.model_type in ("siglip", "clip")
        # SigLIP was trained on texts padded to one length, with no mask.
        self.fixed_length = self.config.model_type.startswith("siglip")

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        """Whether transformers gives this checkpoint a text tower and an image tower."""
        config = cls.read_config(checkpoint)
        network = skeleton(checkpoint, config, network_class(checkpoint, config))
        has_towers = hasattr(network, "get_text_features") and hasattr(network, "get_image_features")
        return has_towers and hasattr(config, "vision_config") and not hasattr(network, "language_model")

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        config = cls.read_config(checkpoint)
        return Traits(
            {"text": tower_of(config.text_config), "image": tower_of(config.vision_config)},
            token_limit=token_limit(checkpoint, config),
            poolings=[*TOKEN_POOLINGS, "projected"],
            unquantized=["head", "visual_projection", "text_projection"],
        )

    @cached_property
    def prompter(self) -> Prompter:
        tokenizer = load_tokenizer(self.checkpoint, lowercase=bool(self.recipe.lowercase))
        return Prompter(tokenizer, renderer(self.recipe.template, tokenizer), self.recipe.max_tokens)

    def picture(self, image: Image) -> Picture:
        pixels = preprocess(self.image_processor, image, self.dtype)
        return Picture(pixels, patch_count(self.config.vision_config, pixels))

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        if isinstance(rows[0][0], Picture):  # the engine never mixes towers
            return [Prompt(pictures=tuple(row)) for row in rows]  # type: ignore[arg-type]
        return [self._filled(prompt) for prompt in self.prompter(rows)]

    def with_limit(self, max_tokens: int) -> Model:
        other: Any = super().with_limit(max_tokens)
        other.fixed_length = False
        return other

    def excerpt(self, prompt: Prompt, kept: np.ndarray) -> Prompt:
        return self._filled(super().excerpt(prompt, kept))

    def _filled(self, prompt: Prompt) -> Prompt:
        """A text's prompt, padded to the fixed length if the tower has one."""
        if not (self.fixed_length and prompt.tokens):
            return prompt
        padding = self.config.text_config.max_position_embeddings - len(prompt.ids)
        ids = np.pad(prompt.ids, (0, padding), constant_values=self.prompter.tokenizer.pad_token_id)
        return replace(prompt, ids=ids, extras={"length": len(prompt.ids)})

    def batch_key(self, prompt: Prompt) -> Hashable:
        return shapes(prompt.pictures[0].pixels) if prompt.pictures else None

    def inputs(self, prompts: Sequence[Prompt]) -> Tensors:
        if prompts[0].pictures:
            return joined([prompt.pictures[0].pixels for prompt in prompts], self.device)
        ids = {"input_ids": self.padded([prompt.ids for prompt in prompts], self.prompter.tokenizer.pad_token_id or 0)}
        return ids if self.fixed_length else ids | {"attention_mask": self.mask(prompts)}

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        inputs = self.inputs(prompts)
        tower: Any = self.network.get_image_features if prompts[0].pictures else self.network.get_text_features
        output = tower(**inputs, output_hidden_states=bool(layers))
        lengths: list[int] | None
        if "pixel_attention_mask" in inputs:  # patches of a variable-size image are padded like tokens
            lengths = inputs["pixel_attention_mask"].sum(1).tolist()
        else:
            lengths = None if prompts[0].pictures else [one.extras.get("length", len(one.ids)) for one in prompts]
        states = {layer: as_positions(one) for layer, one in checked_states(self, output, layers).items()}
        return States(states, lengths, {"projected": output.pooler_output})

    def blocks(self) -> list[torch.nn.Module]:
        towers = (self.network.text_model, self.network.vision_model) if self.thread_safe else ()
        return [layer for tower in towers for layer in tower.encoder.layers]
