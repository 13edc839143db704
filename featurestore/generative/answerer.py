"""A loaded model that scores a question's choices, or replies to it."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from featurestore.engine.torch.backend import ONE_ROW, TorchBackend
from featurestore.engine.torch.checking.check import PathCheck
from featurestore.engine.torch.checking.check_rows import Case, checked_views
from featurestore.engine.torch.checking.checked_runner import CheckedRunner
from featurestore.engine.torch.runners import Runner
from featurestore.errors import ModelError
from featurestore.generative import packed, padded
from featurestore.generative.chat import Chat
from featurestore.models.base import PackedModel, Prompt
from featurestore.util.batching import within_memory
from featurestore.util.runtimes.devices import choose_device, float32_products, free_memory, without_cudnn_attention

CHECKED_PROMPTS = 2


class Answerer:
    """Loads a chat's model, and answers prompts in batches on the fastest path that passes the engine's check."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.new_tokens = chat.prompted.new_tokens
        self.model: Any = chat.model
        self.model.with_head = True
        [tower] = chat.prompted.settings.traits.towers.values()
        self.backend = TorchBackend(self.model, choose_device(chat.prompted.device), chat.prompted.settings.traits)
        self.runner: Runner | None = None
        self.implementation: Any = packed if isinstance(self.model, PackedModel) else padded
        if self.model.device.type == "cuda":  # unlike embedding, this keeps every layer's keys and values
            bytes_per_token = 2 * tower.depth * tower.width * self.model.dtype.itemsize
            self.backend.budget = min(self.backend.budget, free_memory(self.model.device) // (2 * bytes_per_token))
        ends = [self.model.generator.generation_config.eos_token_id, self.model.tokenizer.eos_token_id]
        self.end_tokens = [token for token in np.hstack(ends).tolist() if token is not None]

    def __call__(self, prompts: Sequence[Prompt]) -> dict[Prompt, Any]:
        """For each prompt, its reply or else the log-probability of each choice."""
        if not prompts:
            return {}
        if self.runner is None:
            self.runner = self._checked_runner(prompts)
        answers: dict[Prompt, Any] = {}
        try:
            with torch.inference_mode(), float32_products(tf32=False), without_cudnn_attention():
                for batch in self.runner.batches(prompts):
                    pieces = within_memory(partial(self._answers, self.runner), batch, partial(_shrink, self.runner))
                    answers.update(zip(batch, chain.from_iterable(pieces), strict=True))
        except FloatingPointError:
            fix = "Use --precision bf16 or fp32" if self.model.dtype == torch.float16 else "Check the model's weights"
            raise ModelError(f"The model gave NaN or infinity, so no run was saved. {fix}.") from None
        return answers

    def _checked_runner(self, prompts: Sequence[Prompt]) -> Runner:
        """The fastest path that passes the check on the shortest prompts, which share the question's start."""
        shortest = sorted(prompts, key=lambda prompt: prompt.tokens)[:CHECKED_PROMPTS]
        case = Case(shortest, checked_views(self.chat.prompted.settings.traits, []))
        checked = CheckedRunner(PathCheck(self.backend, [case]))
        if checked.path == ONE_ROW:
            raise ModelError("No batched path works here, and answers need one. Try another --device or --precision.")
        return checked.current

    def _answers(self, runner: Runner, batch: list[Prompt]) -> list[Any]:
        if self.new_tokens:
            replies = self.implementation.generate(runner, batch, self.new_tokens, self.end_tokens)
            return [self.model.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]
        scores = self.implementation.score(runner, batch, self.chat.answers)
        if not np.isfinite(scores).all():
            raise FloatingPointError
        return scores.tolist()


def _shrink(runner: Runner, batch: list[Prompt]) -> None:
    """Halve the token budget after a batch didn't fit in memory."""
    if len(batch) == 1:
        raise ModelError("One row doesn't fit in the device's memory. Lower --max-tokens, or use --precision nf4.")
    runner.budget = max(1, runner.budget // 2)
