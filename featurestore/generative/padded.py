"""Answers from any other model, through transformers' own forward pass, cache and `generate`."""

import copy
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from featurestore.engine.torch.runners import PaddedRunner
from featurestore.models.base import Prompt


def score(runner: PaddedRunner, prompts: Sequence[Prompt], answers: Sequence[np.ndarray]) -> np.ndarray:
    """Each answer's summed log-probability after each prompt."""
    return torch.stack([likelihoods(runner.model, prompt, answers) for prompt in prompts]).cpu().numpy()


def likelihoods(model: Any, prompt: Prompt, answers: Sequence[np.ndarray]) -> torch.Tensor:
    """Each answer's summed log-probability after one prompt, which is computed once."""
    asked = model.generator(**model.inputs([prompt]), use_cache=True, logits_to_keep=1)
    sums = []
    for place, answer in enumerate(answers, 1):
        ids = torch.from_numpy(answer).to(model.device)
        logits = asked.logits[0, -1:]
        if len(ids) > 1:
            cache = asked.cache if place == len(answers) else copy.deepcopy(asked.cache)
            logits = torch.cat([logits, model.generator(input_ids=ids[None, :-1], cache=cache).logits[0]])
        sums.append(logits.float().log_softmax(-1).gather(1, ids[:, None]).sum())
    return torch.stack(sums)


def generate(
    runner: PaddedRunner, prompts: Sequence[Prompt], max_new_tokens: int, ends: Sequence[int]
) -> list[list[int]]:
    """Greedy replies, without their end token."""
    model: Any = runner.model
    inputs = model.inputs(prompts)
    shape = inputs["input_ids"].shape
    for tensor in (tensor for tensor in inputs.values() if tensor.shape == shape):
        for line, prompt in zip(tensor, prompts, strict=True):  # the padding moves to the left
            line.copy_(line.roll(shape[1] - len(prompt.ids)))
    # In place of the checkpoint's own, which may sample or penalize repeats.
    model.generator.generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=list(ends),
        pad_token_id=model.tokenizer.pad_token_id or 0,
        use_cache=True,
    )
    replies = model.generator.generate(**inputs)[:, shape[1] :].tolist()
    return [list(takewhile(lambda token: token not in ends, reply)) for reply in replies]
