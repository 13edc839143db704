"""Any other sentence-transformers pipeline, such as static embeddings, run whole by its own library."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer

from featurestore.errors import ModelError
from featurestore.models.base import PaddedModel, Picture, Prompt, Shown, States
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.networks.loading import quiet
from featurestore.models.pixels import with_pillow
from featurestore.models.prompts.template import fill, lead
from featurestore.models.recipe import CHAT, MOST_TOKENS, SCHEMES, Recipe
from featurestore.models.traits import Tower, Traits
from featurestore.store.features.faults import default_prompt

IMAGE_TOKENS = 256  # a guess that only sizes batches
COUNTED_AT_ONCE = 128  # texts, which the pipeline pads to the longest


class Family(PaddedModel):
    network: Any = None

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        super().__init__(checkpoint, recipe)
        if recipe.precision in SCHEMES or recipe.template == CHAT:
            raise ModelError(f"{checkpoint.source} runs its own pipeline, in fp32, bf16 or fp16, with a plain prompt.")
        self._lock = threading.Lock()  # a fast tokenizer changes its own settings on each call
        self._prompt = default_prompt(checkpoint.folder)
        self._template = recipe.template
        if recipe.pipeline_prompt:
            self._prompt = lead(recipe.template)
            self._template = recipe.template.removeprefix(self._prompt)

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
            template=default_prompt(checkpoint.folder) + "{text}",
            poolings=["sentence"],
            default_view="sentence",
        )

    def load(self, device: torch.device) -> None:
        self.device = device
        self.network = _pipeline(self.checkpoint, device).to(self.dtype)
        self._limited = (self.network.max_seq_length or np.inf) < np.inf
        if self._limited:
            self.network.max_seq_length = self.recipe.max_tokens
        self._takes_media = not {"image", "audio", "video"}.isdisjoint(self.network.modalities)

    def picture(self, image: Image) -> Picture:
        if self.network is not None:
            self._preprocess([image])  # so that an image which the pipeline rejects fails here, alone
        return Picture({}, IMAGE_TOKENS, original=image)

    def prompts(self, rows: Sequence[Shown]) -> list[Prompt]:
        if isinstance(rows[0][0], Picture):  # the engine never mixes towers
            return [Prompt(pictures=tuple(row)) for row in rows]  # type: ignore[arg-type]
        texts = [fill(self._template, "\n".join(map(str, row))) for row in rows]
        limit = self.recipe.max_tokens
        if self.network is None:  # for an estimate
            return [Prompt(np.zeros(min(len(text) // 4 + 1, limit), np.int64)) for text in texts]
        # A pipeline that takes media would open a bare text that looks like a path or a URL.
        inputs = [{"text": text} if self._takes_media else text for text in texts]
        return [
            Prompt(np.zeros(min(count, limit), np.int64), (), self._limited and count > limit, {"input": one})
            for one, count in zip(inputs, self._count_tokens(inputs), strict=True)
        ]

    def forward(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> States:
        inputs = [prompt.pictures[0].original if prompt.pictures else prompt.extras["input"] for prompt in prompts]
        with self._lock:
            vectors = self.network.encode(
                inputs, prompt=self._prompt, batch_size=len(inputs), convert_to_tensor=True, show_progress_bar=False
            )
        return States({}, vectors={"sentence": vectors})

    def _count_tokens(self, inputs: list[Any]) -> list[int]:
        """How many tokens the pipeline makes of each text, up to one past the limit."""
        counts: list[int] = []
        for start in range(0, len(inputs), COUNTED_AT_ONCE):
            some = inputs[start : start + COUNTED_AT_ONCE]
            features = self._preprocess(some, max_length=self.recipe.max_tokens + 1)
            if "offsets" in features:
                counts += np.diff(features["offsets"], append=len(features["input_ids"])).tolist()
            elif "attention_mask" in features:
                counts += features["attention_mask"].sum(1).tolist()
            else:
                counts += [1] * len(some)
        return counts

    def _preprocess(self, inputs: list[Any], **options: Any) -> dict[str, Any]:
        with self._lock:
            return self.network.preprocess(inputs, prompt=self._prompt, **options)


def _pipeline(checkpoint: Checkpoint, device: torch.device) -> Any:
    with quiet():
        pipeline = SentenceTransformer(
            checkpoint.source,
            revision=None if checkpoint.is_local else checkpoint.folder.name,
            device=str(device),
            trust_remote_code=checkpoint.trust_remote_code,
            model_kwargs={"use_kernels": False},
        )
        for module in pipeline.modules():
            if isinstance(module, Transformer):
                module.processor = with_pillow(module.processor, checkpoint)
    return pipeline
