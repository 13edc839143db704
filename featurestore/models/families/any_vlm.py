"""Any other vision-language model that transformers loads, through its own processor, in padded batches."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image

from featurestore.models.architecture import token_limit
from featurestore.models.base import PaddedModel, Picture, Prompt, Shown, States, Tensors, joined, shapes, states_of
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.stability import length_key, padding_is_harmless
from featurestore.models.loading import pretrained, tower_of
from featurestore.models.pixels import in_dtype, load_image_processor
from featurestore.models.prompts.control_tokens import control_tokens, spaced
from featurestore.models.prompts.rendering import join_texts, renderer
from featurestore.models.prompts.truncation import no_room_error, texts_last_first, without_huge_texts
from featurestore.models.recipe import CHAT, Recipe
from featurestore.models.traits import VISION_SIDE, Traits


class Family(PaddedModel):
    may_pad = False

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.processor = pretrained(transformers.AutoProcessor, checkpoint)
        self.processor.image_processor = load_image_processor(checkpoint, recipe.image)
        self.tokenizer = self.processor.tokenizer
        self._render = renderer(recipe.template, self.processor, lambda number, picture: self.processor.image_token)
        self._controls = control_tokens(self.tokenizer)
        self._lock = threading.Lock()

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        config = cls.read_config(checkpoint)
        processor = pretrained(transformers.AutoProcessor, checkpoint)
        return Traits(
            {"joint": tower_of(config.get_text_config())},
            token_limit=token_limit(checkpoint, config),
            template=CHAT if processor.chat_template else "{text}",
            unquantized=VISION_SIDE,
            generative=True,
        )

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.may_pad = padding_is_harmless(self)

    def picture(self, image: Image) -> Picture:
        return Picture({}, 0, original=image)

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        with self._lock:
            return [self._truncated_prompt(join_texts(row)) for row in rows]

    def excerpt(self, prompt: Prompt, kept: np.ndarray) -> Prompt:
        by_token = {name: values[kept] for name, values in prompt.extras["by_token"].items()}
        return replace(prompt, ids=prompt.ids[kept], extras=prompt.extras | {"by_token": by_token})

    def batch_key(self, prompt: Prompt) -> Hashable:
        by_length = length_key(self.config.get_text_config(), prompt, self.may_pad)
        return by_length, tuple(prompt.extras["by_token"]), shapes(prompt.extras["by_row"])

    def inputs(self, prompts: Sequence[Prompt]) -> Tensors:
        pad = {"input_ids": self.tokenizer.pad_token_id or 0}
        by_token = {
            name: self.padded([prompt.extras["by_token"][name] for prompt in prompts], pad.get(name, 0))
            for name in prompts[0].extras["by_token"]
        }
        return by_token | joined([prompt.extras["by_row"] for prompt in prompts], self.device)

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        output = self.network(**self.inputs(prompts), output_hidden_states=bool(layers), use_cache=False)
        return States(states_of(output, layers), [len(prompt.ids) for prompt in prompts])

    def _truncated_prompt(self, row: Shown) -> Prompt:
        """The row's prompt, within the limit. The processor aligns other tensors with the ids, so it gets less text."""
        limit = self.recipe.max_tokens
        cells: list[Any] = list(without_huge_texts(row, limit, lambda text: len(self._token_ends(text))))
        prompt = self._processed(cells)
        for index in texts_last_first(cells):
            while cells[index] and len(prompt.ids) > limit:
                ends = self._token_ends(cells[index])
                kept = len(ends) - (len(prompt.ids) - limit)
                end = ends[kept - 1] if kept > 0 else 0
                cells[index] = cells[index][: min(end, len(cells[index]) - 1)]  # always shorter, so the loop ends
                prompt = self._processed(cells)
                prompt.truncated = True
        if len(prompt.ids) > limit:
            raise no_room_error(limit, len(prompt.ids))
        return prompt

    def _token_ends(self, text: str) -> list[int]:
        """The character at which each of a text's tokens ends."""
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [end for _, end in spans["offset_mapping"]]

    def _processed(self, cells: Shown) -> Prompt:
        """Run the processor on a row, and sort its tensors into those with an entry for each token and the rest."""
        # Processors look for placeholders in the text itself, so a space breaks those that a user's text spells.
        row = spaced(cells, self._controls)
        text = self._render(row)
        images = [cell.original for cell in cells if isinstance(cell, Picture)]
        has_start = text.startswith(self.tokenizer.bos_token or "\0")
        output = self.processor(
            text=[text], images=[images] if images else None, add_special_tokens=not has_start, return_tensors="pt"
        )
        tensors = in_dtype(output, self.dtype)
        tensors.pop("labels", None)
        shape = tensors["input_ids"].shape
        by_token = {name: tensors.pop(name)[0].numpy() for name in list(tensors) if tensors[name].shape == shape}
        return Prompt(by_token["input_ids"], extras={"by_token": by_token, "by_row": tensors})
