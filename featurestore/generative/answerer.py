"""A loaded model that scores a question's choices, or replies to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size

from featurestore.devices import choose_device
from featurestore.engine.runners import PackedRunner
from featurestore.engine.torch_backend import torch_runner
from featurestore.errors import ModelError
from featurestore.generative import packed, padded
from featurestore.generative.chat import Chat
from featurestore.models.base import Prompt


class Answerer:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.new_tokens = chat, chat.task.new_tokens
        self.model: Any = chat.model
        self.model.with_head = True
        [tower] = chat.task.settings.traits.towers.values()
        self.runner = torch_runner(self.model, choose_device(chat.task.device), tower.width)
        self.path: Any = packed if isinstance(self.runner, PackedRunner) else padded
        if self.model.device.type == "cuda":  # unlike embedding, this keeps every layer's keys and values
            kept = 2 * tower.depth * tower.width * self.model.dtype.itemsize
            self.runner.budget = min(self.runner.budget, torch.cuda.mem_get_info(self.model.device)[0] // (2 * kept))
        ends = [self.model.generator.generation_config.eos_token_id, self.model.tokenizer.eos_token_id]
        self.ends = [token for token in np.hstack(ends).tolist() if token is not None]

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Prompt]) -> dict[Prompt, Any]:
        try:
            return {
                prompt: answer
                for batch in self.runner.batches(prompts)
                for prompt, answer in zip(batch, self._within_memory(batch), strict=True)
            }
        except FloatingPointError:
            fix = "Use --precision bf16 or fp32" if self.model.dtype == torch.float16 else "Check the model's weights"
            raise ModelError(f"The model gave NaN or infinity, so no run was saved. {fix}.") from None

    def _within_memory(self, batch: list[Prompt]) -> list[Any]:
        try:
            return self._answers(batch)
        except RuntimeError as error:
            if not should_reduce_batch_size(error):
                raise
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        if len(batch) == 1:
            raise ModelError("One row doesn't fit in the device's memory. Lower --max-tokens, or use --precision nf4.")
        self.runner.budget = max(1, self.runner.budget // 2)
        return self._within_memory(batch[: len(batch) // 2]) + self._within_memory(batch[len(batch) // 2 :])

    def _answers(self, batch: list[Prompt]) -> list[Any]:
        if self.new_tokens:
            replies = self.path.generate(self.runner, batch, self.new_tokens, self.ends)
            return [self.model.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]
        scores = self.path.score(self.runner, batch, self.chat.answers)
        if not np.isfinite(scores).all():
            raise FloatingPointError
        return scores.tolist()
