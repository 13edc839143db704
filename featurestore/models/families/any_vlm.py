"""Any other vision-language model that transformers loads, through its own processor, in padded batches."""

import inspect
import math
import re
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from transformers.modeling_outputs import BaseModelOutput

from featurestore.errors import InputError
from featurestore.models.base import Picture, Prompt, Shown, States, Tensors, joined, shapes
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.any_model import AnyModel
from featurestore.models.families.stability import (
    LONGER_TEXT,
    PLAIN_TEXT,
    checked_states,
    length_key,
    padding_is_harmless,
    plain_image,
    real_lengths,
    steady_output,
)
from featurestore.models.networks.architecture import (
    gives_states,
    network_class,
    text_config,
    token_limit,
    without_head,
)
from featurestore.models.networks.loading import pretrained, skeleton, tower_of
from featurestore.models.pixels import in_dtype, load_image_processor
from featurestore.models.prompts.control_tokens import control_tokens, spaced
from featurestore.models.prompts.rendering import join_texts, renderer, user_turn
from featurestore.models.prompts.truncation import no_room_error, texts_last_first, without_huge_texts
from featurestore.models.recipe import CHAT, Recipe
from featurestore.models.traits import VISION_SIDE, Traits


class Family(AnyModel):
    may_pad = False

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self.processor = pretrained(transformers.AutoProcessor, checkpoint)
        self.processor.image_processor = load_image_processor(checkpoint, recipe.image)
        if _fails_with_pillow(self.processor):
            self.processor.image_processor = load_image_processor(checkpoint, recipe.image, "torchvision")
        self.tokenizer = self.processor.tokenizer
        self._placeholder = _placeholder(self.processor)
        self._fill = renderer(recipe.template, self.processor, lambda number, picture: self._placeholder)
        self._controls = control_tokens(self.tokenizer)
        self._lock = threading.Lock()

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        """Whether one network reads text and images together, and the checkpoint has a processor for both."""
        network = _body(checkpoint, cls.read_config(checkpoint))
        generates = type(network.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        generates = generates or network.can_generate()
        has_states = generates or gives_states(network) or hasattr(network, "language_model")
        reads_images_alone = network.config.is_encoder_decoder and network.main_input_name == "pixel_values"
        if "input_ids" not in _parameters(network) or (generates and reads_images_alone) or not has_states:
            return False
        processor = pretrained(transformers.AutoProcessor, checkpoint)
        return hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        config = cls.read_config(checkpoint)
        processor = pretrained(transformers.AutoProcessor, checkpoint)
        return Traits(
            {"joint": tower_of(text_config(config))},
            token_limit=token_limit(checkpoint, config),
            template=CHAT if processor.chat_template else "{text}",
            unquantized=VISION_SIDE,
            generative=True,
            needs_image=_needs_image(processor, _body(checkpoint, config)),
        )

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.network = without_head(self.network)
        if self._placeholder and not _needs_image(self.processor, self.network):
            with suppress(ValueError):  # some networks say only now that they need an image
                self.may_pad = padding_is_harmless(self, *self.prompts([["a"], [LONGER_TEXT]]))
                return
        with self.probing("an image and a text alone"):
            steady_output(self, *self.prompts([[self.picture(plain_image()), PLAIN_TEXT]]))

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
        inputs: dict[str, Any] = self.inputs(prompts)
        takes = _parameters(self.network)
        inputs["output_hidden_states"] = bool(layers) or not gives_states(self.network)
        if "logits_to_keep" in takes:
            inputs["logits_to_keep"] = 1
        if self.config.is_encoder_decoder and "decoder_input_ids" in takes:
            start = torch.zeros_like(inputs["input_ids"][:, :1])
            both = self.network(**inputs, decoder_input_ids=start, use_cache=False)
            output = BaseModelOutput(both.encoder_last_hidden_state, both.encoder_hidden_states)
        else:
            output = self.network(**inputs, use_cache=False)
        states = checked_states(self, output.get("language_model_outputs", output), layers)
        return States(states, real_lengths(states[None], prompts))

    def _render(self, row: Shown) -> str:
        if self.recipe.template == CHAT:
            return self.processor.apply_chat_template(user_turn(row), tokenize=False, add_generation_prompt=True)
        return self._fill(row)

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
        if re.fullmatch(r" *\w+://\S+ *", text) and hasattr(inspect.getmodule(self.processor), "is_url"):
            raise InputError("the model's processor would fetch this text as a URL")  # as Idefics's does
        images = [cell.original for cell in cells if isinstance(cell, Picture)]
        has_start = text.startswith(self.tokenizer.bos_token or "\0")
        options = {"add_special_tokens": False} if has_start else {}  # else the processor's own default holds
        process = partial(self.processor, text=[text], return_tensors="pt", **options)
        try:
            output = process(images=[images] if images else None)
        except ValueError:
            if len(images) != 1:
                raise
            output = process(images=images)  # a processor that takes one image a row may refuse a list of lists
        tensors = in_dtype(output, self.dtype)
        tensors.pop("labels", None)
        shape = tensors["input_ids"].shape
        by_token = {name: tensors.pop(name)[0].numpy() for name in list(tensors) if tensors[name].shape == shape}
        return Prompt(by_token["input_ids"], extras={"by_token": by_token, "by_row": tensors})


def _fails_with_pillow(processor: Any) -> bool:
    """Whether a processor takes its image processor's arrays for tensors, as Fuyu's does."""
    for start in (getattr(processor, "image_token", None) or "", ""):
        try:
            processor(text=[f"{start}{PLAIN_TEXT}"], images=[plain_image()], return_tensors="pt")
            return False
        except TypeError:
            return True
        except Exception:  # it may want no placeholder; any other fault is reported when the model loads
            continue
    return False


def _placeholder(processor: Any) -> str:
    """What stands for an image in a text. It is empty where the processor makes room for images by itself."""
    token = str(getattr(processor, "image_token", None) or "")
    if not token or processor.chat_template:
        return token
    slot = processor.tokenizer.convert_tokens_to_ids(token)
    slots = {}
    for start in (token, ""):
        with suppress(ValueError):
            ids = processor(text=[start + PLAIN_TEXT], images=[plain_image()])["input_ids"][0]
            slots[start] = list(ids).count(slot)
    return "" if 0 < slots.get("", 0) < slots.get(token, math.inf) else token


def _body(checkpoint: Checkpoint, config: Any) -> Any:
    return without_head(skeleton(checkpoint, config, network_class(checkpoint, config)))


def _parameters(network: Any) -> Any:
    return inspect.signature(network.forward).parameters


def _needs_image(processor: Any, network: Any) -> bool:
    """Whether the processor or the network refuses a row of text alone."""
    parameters = _parameters(network)
    if "pixel_values" in parameters and parameters["pixel_values"].default is inspect.Parameter.empty:
        return True
    try:
        processor(text=[PLAIN_TEXT], images=None)
    except (ValueError, TypeError):
        return True
    return False
