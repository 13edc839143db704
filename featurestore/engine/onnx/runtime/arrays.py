"""A batch of texts as the arrays that a graph takes."""

from collections.abc import Sequence

import numpy as np

from featurestore.models.prompts.prompt import Prompt

LENGTHS = "lengths"  # the positions that pooling covers, which for SigLIP are fewer than it attends to


def text_arrays(prompts: Sequence[Prompt], pad_id: int, first_position: int = 0) -> dict[str, np.ndarray]:
    """Every input that a text graph may have, padded on the right."""
    sizes = np.array([len(prompt.ids) for prompt in prompts])
    positions = np.tile(np.arange(sizes.max()), (len(prompts), 1))
    real = positions < sizes[:, None]
    ids = np.full(real.shape, pad_id)
    ids[real] = np.concatenate([prompt.ids for prompt in prompts])
    return {
        "input_ids": ids,
        "attention_mask": real.astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": positions + first_position,
        LENGTHS: np.array([prompt.extras.get("length", len(prompt.ids)) for prompt in prompts]),
    }
