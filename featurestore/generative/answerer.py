"""A loaded model that scores a question's choices, or replies to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from featurestore.engine.torch.backend import ONE_ROW, TorchBackend
from featurestore.engine.torch.check import PathCheck
from featurestore.engine.torch.check_rows import Case, checked_views
from featurestore.engine.torch.checked_runner import CheckedRunner
from featurestore.engine.torch.runners import Runner, is_out_of_memory
from featurestore.errors import ModelError
from featurestore.generative import packed, padded
from featurestore.generative.chat import Chat
from featurestore.models.base import PackedModel, Prompt
from featurestore.util.devices import choose_device, float32_products, free_memory, without_cudnn_attention

CHECKED_PROMPTS = 2


class Answerer:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.new_tokens = chat.task.new_tokens
        self.model: Any = chat.model
        self.model.with_head = True
        [tower] = chat.task.settings.traits.towers.values()
        self.backend = TorchBackend(self.model, choose_device(chat.task.device), chat.task.settings.traits)
        self.runner: Runner | None = None
        self.path: Any = packed if isinstance(self.model, PackedModel) else padded
        if self.model.device.type == "cuda":  # unlike embedding, this keeps every layer's keys and values
            kept = 2 * tower.depth * tower.width * self.model.dtype.itemsize
            self.backend.budget = min(self.backend.budget, free_memory(self.model.device) // (2 * kept))
        ends = [self.model.generator.generation_config.eos_token_id, self.model.tokenizer.eos_token_id]
        self.ends = [token for token in np.hstack(ends).tolist() if token is not None]

    def __call__(self, prompts: Sequence[Prompt]) -> dict[Prompt, Any]:
        if not prompts:
            return {}
        runner = self.runner = self.runner or self._checked_runner(prompts)
        try:
            with torch.inference_mode(), float32_products(tf32=False), without_cudnn_attention():
                return {
                    prompt: answer
                    for batch in runner.batches(prompts)
                    for prompt, answer in zip(batch, self._within_memory(runner, batch), strict=True)
                }
        except FloatingPointError:
            fix = "Use --precision bf16 or fp32" if self.model.dtype == torch.float16 else "Check the model's weights"
            raise ModelError(f"The model gave NaN or infinity, so no run was saved. {fix}.") from None

    def _checked_runner(self, prompts: Sequence[Prompt]) -> Runner:
        """The fastest path that passes the check on the shortest prompts, which share the question's start."""
        shortest = sorted(prompts, key=lambda prompt: prompt.tokens)[:CHECKED_PROMPTS]
        case = Case(shortest, checked_views(self.chat.task.settings.traits, []))
        checked = CheckedRunner(PathCheck(self.backend, [case]))
        if checked.path == ONE_ROW:
            raise ModelError("No batched path works here, and answers need one. Try another --device or --precision.")
        return checked.current

    def _within_memory(self, runner: Runner, batch: list[Prompt]) -> list[Any]:
        try:
            return self._answers(runner, batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        if len(batch) == 1:
            raise ModelError("One row doesn't fit in the device's memory. Lower --max-tokens, or use --precision nf4.")
        runner.budget = max(1, runner.budget // 2)
        middle = len(batch) // 2
        return self._within_memory(runner, batch[:middle]) + self._within_memory(runner, batch[middle:])

    def _answers(self, runner: Runner, batch: list[Prompt]) -> list[Any]:
        if self.new_tokens:
            replies = self.path.generate(runner, batch, self.new_tokens, self.ends)
            return [self.model.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]
        scores = self.path.score(runner, batch, self.chat.answers)
        if not np.isfinite(scores).all():
            raise FloatingPointError
        return scores.tolist()
