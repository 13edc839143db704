"""Any other sentence-transformers pipeline, such as static embeddings, run whole by its own library."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from sentence_transformers import SentenceTransformer

from featurestore.errors import ModelError
from featurestore.models.base import PaddedModel, Picture, Prompt, Shown, States
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.loading import quiet
from featurestore.models.prompts.template import fill
from featurestore.models.recipe import CHAT, MOST_TOKENS, SCHEMES, Recipe
from featurestore.models.traits import Tower, Traits

IMAGE_TOKENS = 256  # a guess that only sizes batches


class Family(PaddedModel):
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        if recipe.precision in SCHEMES or recipe.template == CHAT:
            raise ModelError(f"{checkpoint.source} runs its own pipeline, in fp32, bf16 or fp16, with a plain prompt.")

    @classmethod
    def read_config(cls, checkpoint: Checkpoint) -> Any:
        return None

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Traits:
        pipeline = _pipeline(checkpoint, torch.device("cpu"))
        tower = Tower(0, pipeline.get_embedding_dimension() or 0)
        return Traits(
            {kind: tower for kind in ("text", "image") if kind in pipeline.modalities},
            token_limit=int(min(pipeline.max_seq_length or MOST_TOKENS, MOST_TOKENS)),
            poolings=["sentence"],
            default_view="sentence",
        )

    def load(self, device: torch.device) -> None:
        self.device = device
        self.network = _pipeline(self.checkpoint, device).to(self.dtype)
        self._limited = np.isfinite(self.network.max_seq_length or np.inf)
        if self._limited:
            self.network.max_seq_length = self.recipe.max_tokens

    def picture(self, image: Image) -> Picture:
        return Picture({}, IMAGE_TOKENS, original=image)

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        return [self._prompt(row) for row in rows]

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        shown = [prompt.extras["shown"] for prompt in prompts]
        if self._limited and not prompts[0].pictures:
            encoded = self.network.tokenizer(shown, verbose=False)["input_ids"]
            for prompt, ids in zip(prompts, encoded, strict=True):
                prompt.truncated = len(ids) > self.recipe.max_tokens
        vectors = self.network.encode(shown, batch_size=len(shown), convert_to_tensor=True, show_progress_bar=False)
        return States({}, vectors={"sentence": vectors})

    def _prompt(self, row: Shown) -> Prompt:
        if isinstance(row[0], Picture):
            return Prompt(pictures=(row[0],), extras={"shown": row[0].original})
        text = fill(self.recipe.template, "\n".join(map(str, row)))
        # The pipeline tokenizes for itself; a length from the characters is enough to size batches.
        return Prompt(np.zeros(min(len(text) // 4 + 1, self.recipe.max_tokens), np.int64), extras={"shown": text})


def _pipeline(checkpoint: Checkpoint, device: torch.device) -> Any:
    with quiet():
        return SentenceTransformer(
            checkpoint.source,
            revision=None if checkpoint.is_local else checkpoint.folder.name,
            device=str(device),
            trust_remote_code=checkpoint.trust_remote_code,
            model_kwargs={"use_kernels": False},
        )
