"""Step 4: lay prompts end to end, with no padding, and compute a shared prefix once.

Sorted prompts share the most with their neighbour. So each prompt adds only the tokens after what it has in common
with the one before, and attends to that one's tokens for the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from featurestore.models.base import PackedModel, Picture, Prompt
from featurestore.models.prompts.prompter import common_prefix

KEYS_PER_TOKEN = 4  # attention gathers each prompt's whole length, so that counts against the budget too


@dataclass
class Pack:
    ids: np.ndarray  # the tokens to compute
    positions: np.ndarray
    tokens: np.ndarray  # every prompt's tokens in turn, as indices into `ids`
    new: np.ndarray  # how many tokens each prompt adds
    lengths: np.ndarray
    pictures: list[Picture]
    slots: np.ndarray  # the indices in `ids` that image features fill
    slot_sources: np.ndarray  # and where those lie in the pictures' joined features
    prompts: Sequence[Prompt] = ()


def batches(model: PackedModel, prompts: Sequence[Prompt], budget: int) -> Iterator[list[Prompt]]:
    """Prompts of one batch key in batches of about `budget` new tokens, with those that share a prefix side by side."""
    if model.causal:
        keys, _ = _keys(model, prompts)
        order = sorted(range(len(prompts)), key=lambda index: keys[index].tobytes())
        shared = _shared([keys[index] for index in order])
    else:
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
        shared = [0] * len(prompts)
    batch: list[Prompt] = []
    new = 0
    total = 0
    for index, common in zip(order, shared, strict=True):
        length = len(prompts[index].ids)
        # A new batch computes the prefix again, so a prompt that mostly shares may overstay a little.
        room = budget * 5 // 4 if 2 * common > length else budget
        if batch and (new + length - common > room or total + length > KEYS_PER_TOKEN * budget):
            yield batch
            batch = []
            new = 0
            total = 0
            common = 0
        batch.append(prompts[index])
        new = new + length - common
        total = total + length
    yield batch


def pack(model: PackedModel, prompts: Sequence[Prompt]) -> Pack:
    """Lay one batch's prompts end to end."""
    keys, pictures = _keys(model, prompts)
    shared = _shared(keys) if model.causal else [0] * len(prompts)
    lengths = np.array([len(key) for key in keys])
    tokens = []
    previous = np.empty(0, np.int64)
    count = 0
    for length, common in zip(lengths.tolist(), shared, strict=True):
        previous = np.concatenate([previous[:common], np.arange(count, count + length - common)])
        tokens.append(previous)
        count += length - common
    ids = np.concatenate([key[common:] for key, common in zip(keys, shared, strict=True)])
    positions = [model.positions(prompt)[..., common:] for prompt, common in zip(prompts, shared, strict=True)]
    slots = np.flatnonzero(ids < 0)
    return Pack(
        ids=ids.clip(min=0),
        positions=np.concatenate(positions, axis=-1),
        tokens=np.concatenate(tokens),
        new=lengths - shared,
        lengths=lengths,
        pictures=pictures,
        slots=slots,
        slot_sources=-1 - ids[slots],
        prompts=prompts,
    )


def _keys(model: PackedModel, prompts: Sequence[Prompt]) -> tuple[list[np.ndarray], list[Picture]]:
    """Token ids in which each image slot is a negative number of its own, so that different images never match."""
    slots: dict[Picture, np.ndarray] = {}
    keys = []
    count = 0
    for prompt in prompts:
        for picture in prompt.pictures:
            if picture not in slots:
                slots[picture] = -1 - np.arange(count, count + picture.tokens)
                count += picture.tokens
        key = prompt.ids
        if prompt.pictures:
            key = key.copy()
            key[key == model.image_token_id] = np.concatenate([slots[picture] for picture in prompt.pictures])
        keys.append(key)
    return keys, list(slots)


def _shared(keys: Sequence[np.ndarray]) -> list[int]:
    """How much of each prompt the one before it covers. Every prompt keeps at least one token of its own."""
    return [0] + [common_prefix(before, key[:-1]) for before, key in pairwise(keys)]
