"""Vectors on their way from a card. The host doesn't wait for them, so it can queue the next batch meanwhile."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from featurestore.engine.rows.windows import Vectors
from featurestore.util.arrays.tokens import as_column, is_token_view


class TokenLayout(NamedTuple):
    """What makes rows of a batch's token states, which lie end to end."""

    ids: np.ndarray
    offsets: np.ndarray
    halved: bool  # whether the model computes in half precision, so that they need be kept no wider


class PendingVectors:
    """A batch's vectors by view, which a card may still be computing."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], layout: TokenLayout | None = None) -> None:
        self._arrived: torch.cuda.Event | None = None
        self._layout = layout
        self._vectors: Vectors = {}
        self._tensors = {}
        for view, tensor in tensors.items():
            # From a card, this copies into pinned memory, after the work that is already queued.
            self._tensors[view] = tensor.float().to("cpu", non_blocking=tensor.is_cuda)
            if tensor.is_cuda:
                self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    @classmethod
    def joined(cls, pieces: Sequence[Vectors]) -> "PendingVectors":
        """Vectors that are on the host already, one piece after another."""
        joined = cls({})
        for view in pieces[0]:
            vectors = np.concatenate([piece[view] for piece in pieces])
            joined._vectors[view] = vectors if is_token_view(view) else vectors.astype(np.float32, copy=False)
        return joined

    def result(self) -> Vectors:
        """Wait for the vectors."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._vectors | {view: self._on_host(view, tensor) for view, tensor in self._tensors.items()}

    def _on_host(self, view: str, tensor: torch.Tensor) -> np.ndarray:
        # A copy frees the pinned memory for the next batch.
        vectors = tensor.numpy() if self._arrived is None else tensor.numpy().copy()
        if not (self._layout and is_token_view(view)):
            return vectors
        # bf16 has a wider range than float16, and a few models use it.
        if self._layout.halved and np.abs(vectors).max() <= np.finfo(np.float16).max:
            vectors = vectors.astype(np.float16)
        return as_column(vectors, self._layout.ids, self._layout.offsets)
