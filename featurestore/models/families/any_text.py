"""Any other text model that transformers loads, in padded batches. Of an encoder-decoder, the encoder."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from featurestore.models.architecture import network_class, without_head
from featurestore.models.base import PaddedModel, Prompt, States, Tensors, states_of
from featurestore.models.families.stability import length_key, padding_is_harmless
from featurestore.models.families.text_base import TextModel


class Family(TextModel, PaddedModel):
    may_pad = False

    def network_class(self) -> Any:
        return network_class(self.checkpoint, self.config)

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.network = without_head(self.network)
        if self.config.is_encoder_decoder:
            self.network = self.network.get_encoder()
        self.network.config.use_cache = False
        self.may_pad = padding_is_harmless(self)

    def batch_key(self, prompt: Prompt) -> Hashable:
        return length_key(self.config, prompt, self.may_pad)

    def inputs(self, prompts: Sequence[Prompt]) -> Tensors:
        ids = self.padded([prompt.ids for prompt in prompts], self.tokenizer.pad_token_id or 0)
        return {"input_ids": ids, "attention_mask": self.mask(prompts)}

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        output = self.network(**self.inputs(prompts), output_hidden_states=bool(layers))
        return States(states_of(output, layers), [len(prompt.ids) for prompt in prompts])
