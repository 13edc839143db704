"""The main loop: prepare a window, run its batches, record the vectors."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from featurestore.devices import choose_device, float32_products
from featurestore.engine.backends import Machine, make_runner
from featurestore.engine.plan import Samples, Window
from featurestore.engine.prepare import Prepared, Preparer, ahead, threads
from featurestore.engine.runners import Vectors
from featurestore.engine.torch_backend import compile_if_worthwhile, compiler_settings
from featurestore.errors import ModelError
from featurestore.host import usable_cores
from featurestore.models.base import Prompt
from featurestore.models.settings import ModelSettings
from featurestore.models.views import View

log = logging.getLogger(__name__)


class Sink(Protocol):
    def add(self, digests: np.ndarray, vectors: Vectors, cut: np.ndarray) -> None: ...

    def skip(self, digest: bytes, reason: str) -> None: ...


class Batch(NamedTuple):
    prepared: Prepared
    prompts: list[Prompt]
    collated: Any


class Embedder:
    """A loaded model that turns windows of rows into vectors."""

    def __init__(self, settings: ModelSettings, machine: Machine, samples: Samples) -> None:
        device = choose_device(machine.device)
        self.model = settings.open(machine.trust_remote_code)
        self.runner = make_runner(self.model, settings, machine, device, samples)
        self.provenance = {
            "backend": self.runner.backend,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "torch": torch.__version__,
            "transformers": version("transformers"),
            "pillow": version("pillow"),
            **self.runner.provenance,
        }

    def embed(
        self, windows: Iterable[Window], views: Sequence[str], sink: Sink, rows: int, advance: Callable[[int], Any]
    ) -> None:
        """`rows` is how many the windows hold in all, and `advance` hears of each batch that is done."""
        with self._thread_pools() as (decoding, running), threads(1) as preparing:
            prepared = ahead(preparing, Preparer(self.model, decoding), windows, depth=1)
            self._compute(running, self._batches(prepared, sink, rows, advance), views, sink, advance)

    @contextmanager
    def _thread_pools(self) -> Iterator[tuple[Executor, Executor]]:
        """Threads that decode images, and threads that run batches."""
        lanes, cores = self.runner.lanes, min(torch.get_num_threads(), usable_cores())
        decoders = cores if self.model.device.type == "cpu" else min(usable_cores(), 32)
        with (
            float32_products(tf32=False),
            threads(decoders) as decoding,
            threads(lanes, max(1, cores // lanes)) as running,
        ):
            yield decoding, running

    def _compute(
        self,
        running: Executor,
        batches: Iterable[Batch],
        views: Sequence[str],
        sink: Sink,
        advance: Callable[[int], Any],
    ) -> None:
        wanted, depth = [View.parse(view) for view in views], 2 * self.runner.lanes
        for batch, vectors in ahead(running, lambda batch: self._run(batch, wanted), batches, depth):
            self._record(batch, vectors, sink)
            advance(len(batch.prompts))

    def _batches(
        self, windows: Iterable[Prepared], sink: Sink, rows: int, advance: Callable[[int], Any]
    ) -> Iterator[Batch]:
        left = rows
        for number, prepared in enumerate(windows):
            for place, reason in prepared.unreadable.items():
                sink.skip(prepared.window.digests[place : place + 1].tobytes(), reason)
                advance(1)
            if number == 0 and prepared.prompts and self.runner.backend == "torch":
                compile_if_worthwhile(self.model, rows * np.mean([prompt.tokens for prompt in prepared.prompts]))
            batches: Iterable[list[Prompt]] = self.runner.batches(list(prepared.prompts))
            if (left := left - len(prepared.window.rows)) <= 0:
                batches = _finishing_together(list(batches), self.runner.lanes)
            for prompts in batches:
                yield Batch(prepared, prompts, self.runner.collate(prompts))

    def _run(self, batch: Batch, views: list[View]) -> tuple[Batch, Vectors]:
        with torch.inference_mode(), compiler_settings(self.model.device):
            return batch, self._within_memory(batch.prompts, batch.collated, views)

    def _within_memory(self, prompts: list[Prompt], collated: Any, views: list[View]) -> Vectors:
        try:
            return self.runner.embed(collated, views)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed batch's tensors alive.
        if len(prompts) == 1:
            raise ModelError(
                f"One row of {prompts[0].tokens:,} tokens doesn't fit in the device's memory. "
                "Lower --max-tokens, or use --precision nf4."
            )
        self.runner.budget = max(1, min(self.runner.budget, sum(prompt.tokens for prompt in prompts) // 2))
        log.info("Out of memory: going on with batches of %d tokens.", self.runner.budget)
        halves = (prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :])
        first, second = (self._within_memory(half, self.runner.collate(half), views) for half in halves)
        return {view: np.concatenate([first[view], second[view]]) for view in first}

    def _record(self, batch: Batch, vectors: Vectors, sink: Sink) -> None:
        window, places = batch.prepared.window, [batch.prepared.prompts[prompt] for prompt in batch.prompts]
        finite = np.all([np.isfinite(values).all(1) for values in vectors.values()], axis=0)
        if not finite.all():
            fix = "Use --precision bf16 or fp32" if self.model.dtype == torch.float16 else "Check the model's weights"
            row = window.names[places[finite.argmin()]]
            raise ModelError(f"The model gave NaN or infinity for {row}, so nothing was published. {fix}.")
        sink.add(window.digests[places], vectors, np.array([prompt.cut for prompt in batch.prompts]))


def _finishing_together(batches: list[list[Prompt]], lanes: int) -> Iterator[list[Prompt]]:
    """A job's last batches are divided among the lanes, so that none idles while another ends a long one."""
    yield from batches[:-lanes]
    for batch in batches[-lanes:]:
        size = math.ceil(len(batch) / lanes)
        yield from (batch[start : start + size] for start in range(0, len(batch), size))


def _is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA raises a class of its own."""
    signs = ("out of memory", "can't allocate memory", "Failed to allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
