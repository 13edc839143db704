"""Step 5: pool each row's states into vectors, on the device, in float32."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from featurestore.engine.torch.pending import PendingVectors, TokenLayout
from featurestore.errors import InputError
from featurestore.models.base import Model, Prompt, States
from featurestore.models.views import TOKENS, View
from featurestore.util.arrays.tokens import LEADING, PATCH, offsets_of
from featurestore.util.runtimes.devices import to_device


def pool(
    model: Model,
    states: States,
    views: Sequence[View],
    tokens: np.ndarray,
    lengths: np.ndarray,
    prompts: Sequence[Prompt],
) -> PendingVectors:
    """Pool states into each view. `tokens` lists every row's positions in turn, in the flattened states."""
    indices = to_device(tokens, model.device)
    ends = to_device(lengths.cumsum(), model.device)
    starts = F.pad(ends[:-1], (1, 0))
    counted = indices
    counted_starts = starts
    if any(prompt.counted for prompt in prompts):
        kept, counts = _counted(tokens, lengths, prompts)
        counted = to_device(kept, model.device)
        counted_starts = to_device(counts.cumsum() - counts, model.device)
    vectors = {}
    for view in views:
        if model.depth is not None and (view.layer is None or view.layer > model.depth):
            raise InputError(f"The model was loaded up to layer {model.depth} only. Load it anew for {str(view)!r}.")
        if view.pooling in states.vectors:
            vectors[str(view)] = states.vectors[view.pooling]
            continue
        flat = states.layers[view.layer].flatten(0, 1)
        if view.pooling == "mean":
            vectors[str(view)] = F.embedding_bag(counted, flat.float(), counted_starts, mode="mean")
        elif view.pooling == TOKENS:
            vectors[str(view)] = flat[counted]
        elif view.pooling == "patches":
            vectors[str(view)] = _mean_after(model.leading_tokens, flat, tokens, lengths)
        elif view.pooling == "sentence":
            spots = starts[:, None] + torch.arange(int(lengths.max()), device=model.device)
            padded = flat[indices[spots.minimum(ends[:, None] - 1)]]
            vectors[str(view)] = model.sentence_head(padded, (spots < ends[:, None]).long())
        else:
            vectors[str(view)] = flat[indices[starts if view.pooling == "cls" else ends - 1]]
    has_tokens = any(view.pooling == TOKENS for view in views)
    return PendingVectors(vectors, _token_layout(model, lengths, prompts) if has_tokens else None)


def _token_layout(model: Model, lengths: np.ndarray, prompts: Sequence[Prompt]) -> TokenLayout:
    rows = []
    for prompt, length in zip(prompts, lengths.tolist(), strict=True):
        # The ids are known only where the network has a state for each, padding aside.
        ids = prompt.ids[: prompt.extras.get("length")]
        if len(ids) != length:
            ids = np.full(length, PATCH)
            ids[: 0 if len(prompt.ids) else model.leading_tokens] = LEADING
        rows.append(ids[slice(*prompt.counted)] if prompt.counted else ids)
    offsets = offsets_of([len(row) for row in rows])
    return TokenLayout(np.concatenate(rows).astype(np.int32), offsets, halved=model.recipe.precision != "fp32")


def _mean_after(skipped: int, flat: torch.Tensor, tokens: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
    """Each row's mean state, without its first `skipped` positions."""
    steps = np.arange(len(tokens)) - np.repeat(lengths.cumsum() - lengths, lengths)
    kept = lengths - skipped
    starts = to_device(kept.cumsum() - kept, flat.device)
    return F.embedding_bag(to_device(tokens[steps >= skipped], flat.device), flat.float(), starts, mode="mean")


def _counted(tokens: np.ndarray, lengths: np.ndarray, prompts: Sequence[Prompt]) -> tuple[np.ndarray, np.ndarray]:
    """`tokens` and `lengths` without the tokens that count in another window of the same text."""
    rows = np.split(tokens, lengths.cumsum()[:-1])
    kept = [row[slice(*prompt.counted)] if prompt.counted else row for row, prompt in zip(rows, prompts, strict=True)]
    return np.concatenate(kept), np.array([len(row) for row in kept])


def real_positions(states: States) -> tuple[np.ndarray, np.ndarray]:
    """The `tokens` and `lengths` of a batch that is padded on the right."""
    rows, width = states.layers[None].shape[:2] if states.layers else (0, 0)
    lengths = np.full(rows, width) if states.lengths is None else np.asarray(states.lengths)
    return np.flatnonzero(np.arange(width) < lengths[:, None]), lengths
