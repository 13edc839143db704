"""The engine's loop for windows that arrive one by one, on several threads."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from featurestore.engine.backends import Machine
from featurestore.engine.embedder import Embedder, Sink, _true_float32
from featurestore.engine.plan import Samples, Window
from featurestore.engine.prepare import Preparer, ahead, threads
from featurestore.models.settings import ModelSettings
from featurestore.models.views import View


class SharedEmbedder(Embedder):
    """Callers take turns on the model, so one prepares its window while another computes."""

    def __init__(self, settings: ModelSettings, machine: Machine, samples: Samples, cores: int) -> None:
        torch.set_num_threads(cores)
        super().__init__(settings, machine, samples)
        lanes, decoders = self.runner.lanes, cores if machine.device == "cpu" else min(os.cpu_count() or 1, 32)
        self._turn, self._for_life = threading.Lock(), ExitStack()
        self._for_life.enter_context(_true_float32())
        self._decoding = self._for_life.enter_context(threads(decoders))
        self._running = self._for_life.enter_context(threads(lanes, max(1, cores // lanes)))

    def embed_window(self, window: Window, views: Sequence[str], sink: Sink, rows: int) -> None:
        """`rows` is how many this embedder may expect in all."""
        wanted, prepared = [View.parse(view) for view in views], Preparer(self.model, self._decoding)(window)
        with self._turn:
            batches, depth = self._batches([prepared], sink, rows, lambda _: None), 2 * self.runner.lanes
            for batch, vectors in ahead(self._running, lambda batch: self._run(batch, wanted), batches, depth):
                self._record(batch, vectors, sink)
