"""Any other text model that transformers loads, in padded batches. Of an encoder-decoder, the encoder."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
import torch

from featurestore.errors import InputError
from featurestore.models.base import Prompt, Shown, States, Tensors
from featurestore.models.families.any_model import AnyModel
from featurestore.models.families.stability import (
    LONGER_TEXT,
    checked_states,
    length_key,
    padding_is_harmless,
    real_lengths,
)
from featurestore.models.families.text_base import TextModel
from featurestore.models.networks.architecture import without_head

SHORT_ROW = 16  # tokens; a model that fails on more has another fault than a row's length


class Family(TextModel, AnyModel):
    may_pad = False
    fewest_tokens = 1

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.network = without_head(self.network)
        if self.config.is_encoder_decoder:
            self.network = self.network.get_encoder()
        getattr(self.network, "config", self.config).use_cache = False
        short, long = super().prompts([["a"], [LONGER_TEXT]])
        with self.probing("a text alone"), torch.inference_mode():
            self.forward([long], [])
        self.fewest_tokens = self._fewest_tokens(long.ids)
        if len(short.ids) < self.fewest_tokens:
            short = Prompt(long.ids[: self.fewest_tokens])
        self.may_pad = padding_is_harmless(self, short, long)

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        prompts = super().prompts(rows)
        if any(0 < len(prompt.ids) < self.fewest_tokens for prompt in prompts):
            raise InputError(f"the model needs at least {self.fewest_tokens} tokens")
        return prompts

    def batch_key(self, prompt: Prompt) -> Hashable:
        return length_key(self.config, prompt, self.may_pad)

    def inputs(self, prompts: Sequence[Prompt]) -> Tensors:
        ids = self.padded([prompt.ids for prompt in prompts], self.tokenizer.pad_token_id or 0)
        return {"input_ids": ids, "attention_mask": self.mask(prompts)}

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        output = self.network(**self.inputs(prompts), output_hidden_states=bool(layers))
        states = checked_states(self, output, layers)
        return States(states, real_lengths(states[None], prompts))

    @torch.inference_mode()
    def _fewest_tokens(self, ids: np.ndarray) -> int:
        """The shortest row that runs. Models that merge neighbouring positions, such as CANINE, need several."""
        for length in range(1, SHORT_ROW):
            with suppress(RuntimeError, ValueError):
                self.forward([Prompt(ids[:length])], [])
                return length
        return 1
