"""Exported towers behind the same interface as torch's runners."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from featurestore.engine.onnx.plans import Plan
from featurestore.engine.onnx.runtime.feeds import DTYPES, feed
from featurestore.engine.onnx.runtime.options import GRAPH
from featurestore.engine.onnx.runtime.sessions import OrtSession, Session
from featurestore.engine.onnx.runtime.trt import ENGINE, TrtSession
from featurestore.engine.torch.pending import PendingVectors
from featurestore.engine.torch.runners import Runner
from featurestore.models.base import Prompt, Tensors
from featurestore.models.views import View
from featurestore.util.batching import sorted_batches


class Exported(NamedTuple):
    folder: Path
    plan: Plan
    may_pad: bool


class OnnxRunner(Runner):
    """The model only prepares rows: its weights are never loaded."""

    def __init__(self, model: Any, towers: Mapping[str, Exported], device: torch.device) -> None:
        self.plans = {tower: export.plan for tower, export in towers.items()}
        super().__init__(model, max(plan.batch_tokens for plan in self.plans.values()))
        self.sessions = {tower: _open(export, device) for tower, export in towers.items()}
        self.backend = "tensorrt" if any(plan.provider == "tensorrt" for plan in self.plans.values()) else "onnx"
        self.streams = torch.get_num_threads() if device.type == "cpu" else 1
        model.device = device
        model.dtype = DTYPES[model.recipe.precision]
        model.may_pad = all(export.may_pad for export in towers.values())

    def largest_batch(self, longest: Prompt) -> int:
        """What the plan allows, or less once memory has run out."""
        return min(self.plans[_tower(longest)].largest_batch(longest.tokens), max(1, self.budget // longest.tokens))

    def _split(self, prompts: list[Prompt]) -> Iterator[list[Prompt]]:
        return sorted_batches(prompts, lambda prompt: prompt.tokens, lambda longest, _: self.largest_batch(longest))

    def collate(self, prompts: Sequence[Prompt]) -> tuple[Session, Tensors]:
        session = self.sessions[_tower(prompts[0])]
        return session, feed(self.model, prompts, session.inputs)

    def launch(self, batch: tuple[Session, Tensors], views: Sequence[View]) -> PendingVectors:
        (session, tensors) = batch
        names = [str(view) for view in views]
        return PendingVectors.joined([dict(zip(names, session.run(tensors, names), strict=True))])


def _tower(prompt: Prompt) -> str:
    return "image" if prompt.pictures else "text"


def _open(export: Exported, device: torch.device) -> Session:
    if export.plan.provider == "tensorrt":
        return TrtSession(export.folder / ENGINE, device)
    return OrtSession(export.folder / GRAPH, device)
