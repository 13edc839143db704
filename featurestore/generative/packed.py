"""Answers from packed families. Prompts go through the engine once, and answers attend to their cached keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from featurestore.engine.torch.pack import KEYS_PER_TOKEN, Pack
from featurestore.engine.torch.runners import PackedRunner
from featurestore.models.base import Model, Prompt

LOGITS_AT_ONCE = 256  # rows of the vocabulary's width
NONE = np.empty(0, np.int64)


class Tail(NamedTuple):
    """A sequence so far."""

    keys: np.ndarray  # its tokens' places in the cache
    position: np.ndarray  # of its last token


class Prefilled:
    """A batch of prompts that has been computed, and can be continued in any number of ways."""

    def __init__(self, runner: PackedRunner, prompts: Sequence[Prompt]) -> None:
        self.runner = runner
        # Given no config, a cache keeps all keys in order; attention applies any sliding window itself.
        self.cache = DynamicCache()
        model = runner.model
        packed, self.batch_key = runner.collate(prompts)
        states = runner.states(packed, self.batch_key, [], model.causal, self.cache).layers[None][0]
        ends = packed.lengths.cumsum()
        self.last = states[packed.tokens[ends - 1]]
        keys = np.split(packed.tokens, ends[:-1])
        self.tails = [Tail(own, model.positions(prompt)[..., -1:]) for own, prompt in zip(keys, prompts, strict=True)]

    def extend(self, tails: Sequence[Tail], tokens: Sequence[np.ndarray]) -> tuple[list[Tail], torch.Tensor]:
        """The longer sequences, and their new tokens' states. Answers are causal, even after a two-way prompt."""
        new = np.array([len(ids) for ids in tokens])
        places = np.split(self.cache.get_seq_length() + np.arange(new.sum()), new.cumsum()[:-1])
        keys = [np.r_[tail.keys, added] for tail, added in zip(tails, places, strict=True)]
        positions = [tail.position + np.arange(1, count + 1) for tail, count in zip(tails, new, strict=True)]
        lengths = np.array([len(own) for own in keys])
        all_positions = np.concatenate(positions, axis=-1)
        packed = Pack(np.concatenate(tokens), all_positions, np.concatenate(keys), new, lengths, [], NONE, NONE)
        states = self.runner.states(packed, self.batch_key, [], True, self.cache).layers[None][0]
        return [Tail(own, steps[..., -1:]) for own, steps in zip(keys, positions, strict=True)], states


def score(runner: PackedRunner, prompts: Sequence[Prompt], answers: Sequence[np.ndarray]) -> np.ndarray:
    """Each answer's summed log-probability after each prompt."""
    batch = Prefilled(runner, prompts)
    rows = len(prompts)
    scores = log_probabilities(runner.model, batch.last, np.tile([answer[0] for answer in answers], (rows, 1)))
    longer = [place for place, answer in enumerate(answers) if len(answer) > 1]
    for start in range(0, len(longer), KEYS_PER_TOKEN):
        some = longer[start : start + KEYS_PER_TOKEN]
        _, states = batch.extend(batch.tails * len(some), [answers[at][:-1] for at in some for _ in range(rows)])
        for at, own in zip(some, states.split([rows * (len(answers[at]) - 1) for at in some]), strict=True):
            wanted = np.tile(answers[at][1:], rows)[:, None]
            scores[:, at] += log_probabilities(runner.model, own, wanted).view(rows, -1).sum(1)
    return scores.cpu().numpy()


def generate(
    runner: PackedRunner, prompts: Sequence[Prompt], max_new_tokens: int, ends: Sequence[int]
) -> list[list[int]]:
    """Greedy replies, without their end token. A finished row leaves the batch."""
    batch = Prefilled(runner, prompts)
    replies = [list[int]() for _ in prompts]
    unfinished = replies
    tails = batch.tails
    states = batch.last
    while True:
        chosen = [token for some in states.split(LOGITS_AT_ONCE) for token in _likeliest(runner.model, some)]
        for reply, token in zip(unfinished, chosen, strict=True):
            if token not in ends:
                reply.append(token)
        kept = [at for at, token in enumerate(chosen) if token not in ends and len(unfinished[at]) < max_new_tokens]
        if not kept:
            return replies
        unfinished = [unfinished[at] for at in kept]
        tails, states = batch.extend([tails[at] for at in kept], [np.array(reply[-1:]) for reply in unfinished])


def log_probabilities(model: Model, states: torch.Tensor, tokens: np.ndarray) -> torch.Tensor:
    """For each state, the log-probability of each token in its row of `tokens` coming next."""
    wanted = torch.from_numpy(tokens).to(states.device).split(LOGITS_AT_ONCE)
    pairs = zip(states.split(LOGITS_AT_ONCE), wanted, strict=True)
    return torch.cat([_logits(model, some).log_softmax(-1).gather(1, ids) for some, ids in pairs])


def _logits(model: Model, states: torch.Tensor) -> torch.Tensor:
    return model.generator.lm_head(states.to(model.dtype)).float()


def _likeliest(model: Model, states: torch.Tensor) -> list[int]:
    best = _logits(model, states).max(-1)
    if not best.values.isfinite().all():
        raise FloatingPointError
    return best.indices.tolist()
