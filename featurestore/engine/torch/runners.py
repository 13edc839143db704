"""The ways through a torch model: packed for the families that a test covers, padded for the rest, or row by row."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from featurestore.engine.rows.windows import Vectors
from featurestore.engine.torch import pack
from featurestore.engine.torch.image_features import features_of
from featurestore.engine.torch.kernels import attention
from featurestore.engine.torch.last_layer import LastLayer
from featurestore.engine.torch.pending import PendingVectors
from featurestore.engine.torch.pooling import pool, real_positions
from featurestore.models.base import Model, PackedModel, PaddedModel, Prompt, States
from featurestore.models.views import View
from featurestore.util.batching import is_out_of_memory as is_out_of_memory
from featurestore.util.batching import padded_batches
from featurestore.util.runtimes.devices import to_device

IMAGE_PATCHES = 1024  # what a picture costs a vision tower, when sizing its batches


class Runner(ABC):
    """Splits prompts into batches, and turns a batch into vectors."""

    backend = "torch"
    streams = 1  # how many batches it may run at once

    def __init__(self, model: Model, budget: int) -> None:
        self.model = model
        self.budget = budget
        self.provenance: dict[str, Any] = {}

    def batches(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        by_key: dict[Hashable, list[Prompt]] = defaultdict(list)
        for prompt in prompts:
            by_key[self.model.batch_key(prompt)].append(prompt)
        for alike in by_key.values():
            yield from self._split(alike)

    def _split(self, prompts: list[Prompt]) -> Iterator[list[Prompt]]:
        return padded_batches(prompts, lambda prompt: prompt.tokens, self.budget)

    def collate(self, prompts: Sequence[Prompt]) -> Any:
        """The host's share of a batch, done while the device is still busy with the one before."""
        return prompts

    @abstractmethod
    def launch(self, batch: Any, views: Sequence[View]) -> PendingVectors:
        """Start computing a collated batch. A card goes on with it after this returns."""

    def embed(self, batch: Any, views: Sequence[View]) -> Vectors:
        """Compute a collated batch, and wait for its vectors."""
        return self.launch(batch, views).result()

    def expect(self, seconds: float) -> None:  # noqa: B027 (most runners have no use for it)
        """Note how long the model will be busy with the rest of the job."""


class PaddedRunner(Runner):
    model: PaddedModel

    def launch(self, batch: Sequence[Prompt], views: Sequence[View]) -> PendingVectors:
        states = self.model.forward(batch, _layers(views))
        return pool(self.model, states, views, *real_positions(states), batch)


class PackedRunner(Runner):
    model: PackedModel
    last_layer: LastLayer | None = None  # on a path that skips the tokens that no view reads

    def __init__(self, model: PackedModel, budget: int, kernel: attention.VarlenKernel | None = None) -> None:
        super().__init__(model, budget)
        self._layout = partial(attention.varlen, kernel=kernel) if kernel else attention.buckets

    def _split(self, prompts: list[Prompt]) -> Iterator[list[Prompt]]:
        return pack.batches(self.model, prompts, self.budget)

    def collate(self, prompts: Sequence[Prompt]) -> tuple[pack.Pack, Hashable]:
        return pack.pack(self.model, prompts), self.model.batch_key(prompts[0])

    def launch(self, batch: tuple[pack.Pack, Hashable], views: Sequence[View]) -> PendingVectors:
        packed, batch_key = batch
        with self.last_layer.computing_for(packed, views) if self.last_layer else nullcontext():
            states = self.states(packed, batch_key, _layers(views), self.model.causal)
        return pool(self.model, states, views, packed.tokens, packed.lengths, packed.prompts)

    def states(
        self, packed: pack.Pack, batch_key: Hashable, layers: Sequence[int], causal: bool, cache: Any = None
    ) -> States:
        """Run a pack through the text model. With a cache, the pack's `tokens` count the cached ones first."""
        model = self.model
        embeddings = model.text_model.get_input_embeddings()(to_device(packed.ids, model.device))
        embeddings = embeddings.to(model.residual_dtype)
        images = {}
        if packed.pictures:
            features = torch.cat(features_of(model, packed.pictures, max(1, self.budget // IMAGE_PATCHES)))
            features = features[to_device(packed.slot_sources, model.device)]
            images = model.place_images(embeddings, to_device(packed.slots, model.device), features)
        positions = to_device(packed.positions, model.device)
        layout = self._layout(packed, causal, model.device)
        return model.forward(embeddings, positions, layers, batch_key, pack=layout, cache=cache, **images)


class OneRowRunner(Runner):
    """The plain path: each row alone, under transformers' own attention and masks."""

    def launch(self, batch: Sequence[Prompt], views: Sequence[View]) -> PendingVectors:
        rows = []
        for prompt in batch:
            states = self._states(prompt, _layers(views))
            rows.append(pool(self.model, states, views, *real_positions(states), [prompt]).result())
        return PendingVectors.joined(rows)

    def _states(self, prompt: Prompt, layers: Sequence[int]) -> States:
        model = self.model
        if isinstance(model, PaddedModel):
            return model.forward([prompt], layers)
        assert isinstance(model, PackedModel)
        ids = to_device(prompt.ids, model.device)
        slots = to_device(prompt.ids == (model.image_token_id if prompt.pictures else -1), model.device)
        embeddings = model.text_model.get_input_embeddings()(ids.masked_fill(slots, 0)).to(model.residual_dtype)
        images = {}
        if prompt.pictures:
            images = model.place_images(embeddings, slots, torch.cat(features_of(model, prompt.pictures, 1)))
        # transformers takes a mask of four axes as it is, and from one of two it makes the model's own.
        shape = (1, len(ids)) if model.causal else (1, 1, len(ids), len(ids))
        mask = torch.ones(shape, dtype=torch.bool, device=model.device)
        positions = to_device(model.positions(prompt), model.device)
        return model.forward(embeddings, positions, layers, model.batch_key(prompt), attention_mask=mask, **images)


def _layers(views: Sequence[View]) -> list[int]:
    return sorted({view.layer for view in views if view.layer is not None})
