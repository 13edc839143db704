"""The main loop: prepare a window, run its batches, record the vectors."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import PIL
import torch
import transformers

from featurestore.engine.advice import advise_on_device, advise_on_precision
from featurestore.engine.backends import Machine, make_runner
from featurestore.engine.pace import Pace
from featurestore.engine.pending import PendingVectors, Vectors
from featurestore.engine.plan import Samples, Window
from featurestore.engine.prepare import Prepared, Preparer, ahead, threads
from featurestore.engine.torch.runners import is_out_of_memory
from featurestore.errors import ModelError
from featurestore.models.base import Prompt
from featurestore.models.settings import ModelSettings
from featurestore.models.views import View
from featurestore.util.devices import choose_device, device_name, float32_products, without_cudnn_attention
from featurestore.util.host import usable_cores

log = logging.getLogger(__name__)


class Sink(Protocol):
    def add(self, digests: np.ndarray, vectors: Vectors, cut: np.ndarray) -> None: ...

    def skip(self, digest: bytes, reason: str) -> None: ...


class Batch(NamedTuple):
    prepared: Prepared
    prompts: list[Prompt]
    collated: Any
    tokens_after: float  # about how many the rest of the job has


class Encoder:
    """A loaded model that turns windows of rows into vectors."""

    def __init__(self, settings: ModelSettings, machine: Machine, samples: Samples) -> None:
        self.device = choose_device(machine.device)
        if machine.device is None:
            advise_on_device(settings, self.device)
        self.model = settings.open(machine.trust_remote_code)
        self.runner = make_runner(self.model, settings, machine, self.device, samples)
        if machine.precision_is_default:
            advise_on_precision(settings, self.model)
        self._pace = Pace()

    @property
    def provenance(self) -> dict[str, Any]:
        """What has computed the vectors so far."""
        return {
            "backend": self.runner.backend,
            "device": device_name(self.device),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "pillow": PIL.__version__,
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
        streams = self.runner.streams
        cores = min(torch.get_num_threads(), usable_cores())
        decoders = cores if self.model.device.type == "cpu" else min(usable_cores(), 32)
        with (
            float32_products(tf32=False),
            without_cudnn_attention(),
            threads(decoders) as decoding,
            threads(streams, max(1, cores // streams)) as running,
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
        wanted = [View.parse(view) for view in views]

        def launch(batch: Batch) -> tuple[Batch, PendingVectors, float]:
            started = time.perf_counter()
            with torch.inference_mode():
                return batch, self._within_memory(batch.prompts, batch.collated, wanted), started

        # While this waits for one batch, the next are queued on the card.
        for batch, pending, started in ahead(running, launch, batches, depth=2 * self.runner.streams):
            vectors = pending.result()
            self._pace.record(sum(prompt.tokens for prompt in batch.prompts), started, time.perf_counter())
            self.runner.expect(self._pace.seconds_for(batch.tokens_after))
            self._record(batch, vectors, sink)
            advance(len(batch.prompts))

    def _batches(
        self, windows: Iterable[Prepared], sink: Sink, rows: int, advance: Callable[[int], Any]
    ) -> Iterator[Batch]:
        left = rows
        for prepared in windows:
            for place, reason in prepared.unreadable.items():
                sink.skip(prepared.window.digests[place : place + 1].tobytes(), reason)
                advance(1)
            tokens_after = left * sum(prompt.tokens for prompt in prepared.prompts) / len(prepared.window.rows)
            batches: Iterable[list[Prompt]] = self.runner.batches(list(prepared.prompts))
            if (left := left - len(prepared.window.rows)) <= 0:
                batches = _finishing_together(list(batches), self.runner.streams)
            for prompts in batches:
                tokens_after -= sum(prompt.tokens for prompt in prompts)
                yield Batch(prepared, prompts, self.runner.collate(prompts), tokens_after)

    def _within_memory(self, prompts: list[Prompt], collated: Any, views: list[View]) -> PendingVectors:
        try:
            return self.runner.launch(collated, views)
        except RuntimeError as error:
            if not is_out_of_memory(error):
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
        parts = [self._within_memory(half, self.runner.collate(half), views).result() for half in halves]
        return PendingVectors.of_parts(parts)

    def _record(self, batch: Batch, vectors: Vectors, sink: Sink) -> None:
        window = batch.prepared.window
        places = [batch.prepared.prompts[prompt] for prompt in batch.prompts]
        finite = np.all([np.isfinite(values).all(1) for values in vectors.values()], axis=0)
        if not finite.all():
            fix = "Use --precision bf16 or fp32" if self.model.dtype == torch.float16 else "Check the model's weights"
            row = window.names[places[finite.argmin()]]
            raise ModelError(f"The model gave NaN or infinity for {row}, so nothing was published. {fix}.")
        sink.add(window.digests[places], vectors, np.array([prompt.truncated for prompt in batch.prompts]))


def _finishing_together(batches: list[list[Prompt]], streams: int) -> Iterator[list[Prompt]]:
    """A job's last batches are divided among the lanes, so that none idles while another ends a long one."""
    yield from batches[:-streams]
    for batch in batches[-streams:]:
        size = math.ceil(len(batch) / streams)
        yield from (batch[start : start + size] for start in range(0, len(batch), size))
