"""The two ways through a torch model: packed for the families that a test covers, padded for the rest."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from featurestore.engine import attention, pack
from featurestore.engine.pool import pool, real_positions
from featurestore.engine.residual import widen_residual
from featurestore.engine.see import features_of
from featurestore.models.base import Model, PackedModel, PaddedModel, Prompt, States
from featurestore.models.views import View

Item = TypeVar("Item")
Vectors = dict[str, np.ndarray]
MOST_PADDING = 1 / 16  # of the budget: about what one more batch costs
IMAGE_PATCHES = 1024  # what a picture costs a vision tower, when sizing its batches


class Runner(ABC):
    """Splits prompts into batches, and turns a batch into vectors."""

    backend = "torch"
    lanes = 1  # how many batches it may run at once

    def __init__(self, model: Model, budget: int) -> None:
        self.model, self.budget = model, budget
        self.provenance: dict[str, str] = {}

    def batches(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        regimes: dict[Hashable, list[Prompt]] = defaultdict(list)
        for prompt in prompts:
            regimes[self.model.regime(prompt)].append(prompt)
        for alike in regimes.values():
            yield from self._split(alike)

    def _split(self, prompts: list[Prompt]) -> Iterator[list[Prompt]]:
        return padded_batches(prompts, lambda prompt: prompt.tokens, self.budget)

    def collate(self, prompts: Sequence[Prompt]) -> Any:
        """The host's share of a batch, done while the device is still busy with the one before."""
        return prompts

    @abstractmethod
    def embed(self, batch: Any, views: Sequence[View]) -> Vectors: ...


class PaddedRunner(Runner):
    model: PaddedModel

    def embed(self, batch: Sequence[Prompt], views: Sequence[View]) -> Vectors:
        states = self.model.forward(batch, _layers(views))
        return pool(self.model, states, views, *real_positions(states))


class PackedRunner(Runner):
    model: PackedModel

    def __init__(self, model: PackedModel, budget: int) -> None:
        super().__init__(model, budget)
        # On the text model alone: an image tower has no pack to attend by.
        model.text_model.config._attn_implementation = attention.PACKED
        self.residual_dtype = widen_residual(model.text_model, model.dtype)

    def _split(self, prompts: list[Prompt]) -> Iterator[list[Prompt]]:
        return pack.batches(self.model, prompts, self.budget)

    def collate(self, prompts: Sequence[Prompt]) -> tuple[pack.Pack, Hashable]:
        return pack.pack(self.model, prompts), self.model.regime(prompts[0])

    def embed(self, batch: tuple[pack.Pack, Hashable], views: Sequence[View]) -> Vectors:
        packed, regime = batch
        states = self.states(packed, regime, _layers(views), self.model.causal)
        return pool(self.model, states, views, packed.tokens, packed.lengths)

    def states(
        self, packed: pack.Pack, regime: Hashable, layers: Sequence[int], causal: bool, cache: Any = None
    ) -> States:
        """With a cache, the pack's `tokens` count the cached ones first."""
        model = self.model
        ids, positions, slots, sources = (
            torch.from_numpy(array).to(model.device)
            for array in (packed.ids, packed.positions, packed.slots, packed.slot_sources)
        )
        layout = attention.layout(packed, causal, model.device, model.dtype)
        embeddings = model.text_model.get_input_embeddings()(ids).to(self.residual_dtype)
        if packed.pictures:
            features = features_of(model, packed.pictures, max(1, self.budget // IMAGE_PATCHES))
            embeddings[slots] = torch.cat(features)[sources].to(embeddings.dtype)
        return model.forward(embeddings, positions, layers, regime, layout, cache)


def padded_batches(items: Iterable[Item], tokens: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Longest first, so that each batch is padded little and the first is the likeliest to run out of memory."""
    ordered = sorted(items, key=lambda item: -tokens(item))
    lengths, start = np.array([tokens(item) for item in ordered]), 0
    while start < len(ordered):
        fitting = lengths[start : start + max(1, budget // lengths[start])]
        size = int(np.count_nonzero(np.cumsum(lengths[start] - fitting) <= MOST_PADDING * budget))
        yield ordered[start : (start := start + size)]


def _layers(views: Sequence[View]) -> list[int]:
    return sorted({view.layer for view in views if view.layer is not None})
