"""Vectors on their way from a card. The host doesn't wait for them, so it can queue the next batch meanwhile."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from featurestore.engine.windows import Vectors


class PendingVectors:
    """A batch's vectors by view, which a card may still be computing."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._arrived: torch.cuda.Event | None = None
        self._tensors = {}
        for view, tensor in tensors.items():
            # From a card, this copies into pinned memory, after the work that is already queued.
            self._tensors[view] = tensor.float().to("cpu", non_blocking=tensor.is_cuda)
            if tensor.is_cuda:
                self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    @classmethod
    def joined(cls, pieces: Sequence[Vectors]) -> "PendingVectors":
        """Vectors that are on the host already, one piece after another."""
        return cls({view: torch.from_numpy(np.concatenate([piece[view] for piece in pieces])) for view in pieces[0]})

    def result(self) -> Vectors:
        """Wait for the vectors."""
        if self._arrived is None:
            return {view: tensor.numpy() for view, tensor in self._tensors.items()}
        self._arrived.synchronize()
        # Copies, so that the pinned memory is free for the next batch.
        return {view: tensor.numpy().copy() for view, tensor in self._tensors.items()}
