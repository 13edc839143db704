"""Llama-like language models, packed."""

from dataclasses import replace

import torch

from featurestore.models.base import PackedModel
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.families.text_base import TextModel
from featurestore.models.networks.loading import load_tokenizer
from featurestore.models.precision import default_precision
from featurestore.models.traits import Traits


class Family(TextModel, PackedModel):
    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        traits = super().describe(checkpoint)
        is_mistral = checkpoint.json("config.json")["model_type"] == "mistral"
        if is_mistral and "[INST]" in str(load_tokenizer(checkpoint).chat_template):
            traits = replace(traits, template="[INST] {text} [/INST]")
        return replace(traits, precision=default_precision(traits.towers["text"]))

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.text_model.layers)
