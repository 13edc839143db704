"""The engine's loop for windows that arrive one by one, on several threads."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from featurestore.engine.backends import Machine
from featurestore.engine.encoder import Encoder, Sink
from featurestore.engine.plan import Samples, Window
from featurestore.engine.prepare import Preparer
from featurestore.models.settings import ModelSettings


class SharedEncoder(Encoder):
    """Callers take turns on the model, so one prepares its window while another computes."""

    def __init__(self, settings: ModelSettings, machine: Machine, samples: Samples, cores: int) -> None:
        torch.set_num_threads(cores)
        super().__init__(settings, machine, samples)
        self._turn = threading.Lock()
        self._for_life = ExitStack()
        self._decoding, self._running = self._for_life.enter_context(self._thread_pools())

    def embed_window(self, window: Window, views: Sequence[str], sink: Sink, rows: int) -> None:
        """`rows` is how many this embedder may expect in all."""
        prepared = Preparer(self.model, self._decoding)(window)
        with self._turn:
            self._compute(self._running, self._batches([prepared], sink, rows, _unheard), views, sink, _unheard)


def _unheard(rows: int) -> None:
    """The driver counts progress by whole windows."""
