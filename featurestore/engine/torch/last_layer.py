"""Where views read only rows' first and last tokens, the last layer computes no others once it has attended."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from featurestore.engine.torch.pack import Pack
from featurestore.models.base import PackedModel
from featurestore.models.views import View

# The parts of a layer that follow its attention and take each token alone, as transformers names them.
TOKENWISE = ("self_attn.o_proj", "attn.Wo", "mlp", "attention.output.dense", "intermediate", "output.dense")


class Kept(NamedTuple):
    tokens: Tensor
    among: int


_kept: ContextVar[Kept | None] = ContextVar("kept", default=None)  # each stream has its own


class LastLayer:
    """Hooks into a packed model's last layer, until `undo` closes."""

    def __init__(self, model: PackedModel, undo: ExitStack) -> None:
        self._head = model.sentence_head
        inside = set(model.text_model.modules())
        layers = [block for block in model.blocks() if block in inside]
        self._number = len(layers)
        for name, part in layers[-1].named_modules() if layers else ():
            if name in TOKENWISE:
                undo.enter_context(part.register_forward_pre_hook(_select))
                undo.enter_context(part.register_forward_hook(_spread))

    def spares(self, view: View) -> bool:
        """Whether a view can do without this layer's states of rows' inner tokens."""
        if view.layer is not None and view.layer < self._number:
            return True
        return self._head.reads_ends_only if view.pooling == "sentence" else view.pooling in ("cls", "last")

    @contextmanager
    def computing_for(self, pack: Pack, views: Sequence[View]) -> Iterator[None]:
        """Within it, this thread computes what these views read. The layer's other states mean nothing."""
        kept = None
        if all(map(self.spares, views)):
            ends = pack.lengths.cumsum()
            tokens = np.union1d(pack.tokens[ends - pack.lengths], pack.tokens[ends - 1])
            kept = Kept(torch.from_numpy(tokens), len(pack.ids))
        earlier = _kept.set(kept)
        try:
            yield
        finally:
            _kept.reset(earlier)


def _select(part: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    kept = _kept.get()
    return None if kept is None else (inputs[0][:, kept.tokens],)


def _spread(part: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
    if (kept := _kept.get()) is None:
        return None
    return output.new_zeros(1, kept.among, output.shape[-1]).index_copy_(1, kept.tokens, output)
