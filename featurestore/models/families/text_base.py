"""What all text-only families share."""

from collections.abc import Sequence

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from featurestore.models.base import Model, Prompt, Shown
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.architecture import text_config, token_limit
from featurestore.models.networks.loading import load_tokenizer, tower_of
from featurestore.models.prompts.prompter import Prompter
from featurestore.models.prompts.rendering import renderer
from featurestore.models.recipe import CHAT, Recipe
from featurestore.models.sentence import SentenceHead, lowercases
from featurestore.models.traits import Traits


class TextModel(Model):
    """A text-only model, with its tokenizer and any sentence-transformers pooling."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        self._lowercase = lowercases(checkpoint)
        prompt_too = recipe.lowercase or (self._lowercase and recipe.pipeline_prompt)
        self.tokenizer = load_tokenizer(checkpoint, lowercase=bool(prompt_too))
        render = renderer(recipe.template, self.tokenizer)
        self.prompter = Prompter(self.tokenizer, render, recipe.max_tokens, recipe.template != CHAT)

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        config = cls.read_config(checkpoint)
        tokenizer = load_tokenizer(checkpoint)
        kind = config.model_type
        generative = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        limit = token_limit(checkpoint, config)
        return Traits(
            {"text": tower_of(text_config(config))},
            token_limit=limit,
            max_tokens=limit if generative else min(limit, tokenizer.model_max_length),
            generative=generative,
        )

    def load(self, device: torch.device) -> None:
        super().load(device)
        self.sentence_head = SentenceHead.of(self.checkpoint, self.tokenizer, self.recipe.template, device)

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        return self.prompter([[str(cell).lower() for cell in row] for row in rows] if self._lowercase else rows)
