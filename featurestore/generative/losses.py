"""The training loss: each row's mean cross-entropy over its answer's tokens, and no others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from featurestore.engine.torch.image_features import features_of
from featurestore.generative.packed import log_probabilities
from featurestore.generative.padded import likelihoods
from featurestore.models.base import Model, PackedModel, Prompt


class Example(NamedTuple):
    """A prompt, and the tokens that the model should answer with."""

    prompt: Prompt
    answer: np.ndarray


def answer_losses(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    """Each example's loss, in no fixed order."""
    if not isinstance(model, PackedModel):
        return -torch.cat([likelihoods(model, prompt, [answer]) / len(answer) for prompt, answer in examples])
    by_key = defaultdict(list)
    for example in examples:
        by_key[model.batch_key(example.prompt)].append(example)
    return torch.stack([loss for alike in by_key.values() for loss in _losses(model, alike)])


def _losses(model: PackedModel, examples: Sequence[Example]) -> list[torch.Tensor]:
    """The losses of examples with one batch key. Rows are padded on the right, where no real token attends."""
    rows = [np.r_[prompt.ids, answer[:-1]] for prompt, answer in examples]
    ids = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    positions = [model.positions(replace(prompt, ids=row)) for (prompt, _), row in zip(examples, ids, strict=True)]
    with model.fixed_batch_key(model.batch_key(examples[0].prompt)):
        states = model.text_model(
            **_embedded(model, torch.from_numpy(ids).to(model.device), examples),
            position_ids=torch.from_numpy(np.stack(positions, axis=-2)).to(model.device),
            attention_mask=None if model.causal else _two_way_prompts(examples, ids.shape[1]).to(model.device),
            use_cache=False,
        ).last_hidden_state
    return [
        -log_probabilities(model, row[len(prompt.ids) - 1 :][: len(answer)], answer[:, None]).mean()
        for row, (prompt, answer) in zip(states, examples, strict=True)
    ]


@torch.no_grad()
def _embedded(model: PackedModel, ids: torch.Tensor, examples: Sequence[Example]) -> dict[str, Any]:
    """The text model's inputs: the batch's embeddings, with image features in the image slots."""
    embed = model.text_model.get_input_embeddings()
    pictures = [picture for prompt, _ in examples for picture in prompt.pictures]
    if not pictures:
        return {"inputs_embeds": embed(ids)}
    slots: Any = ids == model.image_token_id
    embeddings = embed(ids.masked_fill(slots, 0))
    images = model.place_images(embeddings, slots, torch.cat(features_of(model, pictures, len(pictures))))
    return {"inputs_embeds": embeddings, **images}


def _two_way_prompts(examples: Sequence[Example], width: int) -> torch.Tensor:
    """An attention mask in which every token attends to the whole prompt, and to the answer up to itself."""
    keys = torch.arange(width)
    ends = torch.tensor([len(prompt.ids) for prompt, _ in examples])
    return (keys <= keys[:, None]) | (keys < ends[:, None, None, None])
