"""The main loop: prepare a window, run its batches, and yield their vectors."""

import logging
import math
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch
import transformers

from featurestore.engine.backends import Machine, make_runner
from featurestore.engine.onnx.rows import made_up
from featurestore.engine.plan import IMAGE_WEIGHT, WINDOW
from featurestore.engine.rows.long_rows import WindowPooler
from featurestore.engine.rows.prepare import Prepared, Preparer, ahead, thread_pool
from featurestore.engine.rows.windows import Encoded, Row, Samples, Vectors, Window, kinds_of
from featurestore.engine.torch.advice import advise_on_device, advise_on_precision
from featurestore.engine.torch.pace import Pace
from featurestore.engine.torch.pending import PendingVectors
from featurestore.errors import InputError, ModelError
from featurestore.models.base import Prompt
from featurestore.models.settings import ModelSettings
from featurestore.models.views import View
from featurestore.util.arrays.tokens import finite_rows
from featurestore.util.batching import within_memory
from featurestore.util.host import usable_cores
from featurestore.util.runtimes.devices import choose_device, device_name, float32_products, without_cudnn_attention

log = logging.getLogger(__name__)

MOST_DECODERS = 32


class Batch(NamedTuple):
    prepared: Prepared
    prompts: list[Prompt]  # none in the batch that only reports a window's unreadable rows
    collated: Any
    tokens_after: float  # about how many the rest of the job has
    pooler: WindowPooler


class Launched(NamedTuple):
    batch: Batch
    pending: PendingVectors
    started: float


class Encoder:
    """A model that stays loaded, and turns rows into vectors.

    Threads may share it. They take turns by windows, so that one's rows are prepared while another's are computed.
    Its fast path is checked on `samples`, or else on made-up rows.
    """

    def __init__(self, settings: ModelSettings, machine: Machine, samples: Samples | None = None) -> None:
        self.settings = settings
        self.device = choose_device(machine.device)
        if machine.device is None:
            advise_on_device(settings, self.device)
        self.model = settings.open(machine.trust_remote_code)
        if samples is None:
            samples = {
                tower: (made_up_window(tower), [settings.traits.default_view]) for tower in settings.traits.towers
            }
        self.runner = make_runner(self.model, settings, machine, self.device, samples)
        if machine.precision_is_default:
            advise_on_precision(settings, self.model)
        self._pace = Pace()
        self._turn = threading.Lock()
        cores = min(torch.get_num_threads(), usable_cores())
        self._decoding = thread_pool(cores if self.model.device.type == "cpu" else min(usable_cores(), MOST_DECODERS))
        self._preparing = thread_pool(1)
        self._running = thread_pool(self.runner.streams, max(1, cores // self.runner.streams))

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

    def encode(self, rows: Sequence[Row], view: str | None = None) -> np.ndarray:
        """One vector for each row, in order. A row is a text, an image (a Path, bytes or PIL), or a list of those."""
        view = view or self.settings.traits.default_view
        if isinstance(rows, str | bytes) or not len(rows):
            raise InputError("Give a list of one or more rows, each a text, an image or a list of those.")
        size = WINDOW if all(isinstance(row, str) for row in rows) else WINDOW // IMAGE_WEIGHT
        vectors: dict[int, np.ndarray] = {}
        for start in range(0, len(rows), size):
            window = Window.of(rows[start : start + size], start)
            self._check_one_tower(window)
            with closing(self.embed([window], [view], len(rows) - start)) as results:
                for encoded in results:
                    for place, reason in encoded.unreadable.items():
                        raise InputError(f"The image in {window.names[place]} can't be embedded: {reason}.")
                    vectors.update(zip((start + place for place in encoded.places), encoded.vectors[view], strict=True))
        return np.stack([vectors[place] for place in range(len(rows))])

    def embed(self, windows: Iterable[Window], views: Sequence[str], rows: int) -> Generator[Encoded, None, None]:
        """Yield each batch's vectors as it is done. Exhaust or close the generator before starting another.

        `rows` is about how many are to come, which decides whether compiling the model pays.
        """
        launch = partial(self._launch, views=[View.parse(view) for view in views])
        with (
            float32_products(tf32=False),
            without_cudnn_attention(),
            closing(ahead(self._preparing, Preparer(self.model, self._decoding), windows, depth=1)) as prepared,
            closing(self._batches(prepared, rows)) as batches,
            # While this waits for one batch, the next are queued on the card.
            closing(ahead(self._running, launch, batches, depth=2 * self.runner.streams)) as launched,
        ):
            yield from map(self._finish, launched)

    def _check_one_tower(self, window: Window) -> None:
        shapes = {tuple(kinds_of(row)) for row in window.rows}
        towers = {self.settings.traits.tower_for(kinds) for kinds in shapes}
        if None in towers or len(towers) > 1:
            takes = " or ".join(self.settings.traits.towers)
            raise InputError(f"{self.settings.name} takes {takes} rows, one kind at a time. Give it only those.")

    def _batches(self, windows: Iterable[Prepared], rows_left: int) -> Generator[Batch, None, None]:
        for prepared in windows:
            rows = len(prepared.window.rows)
            tokens_after = rows_left * _tokens(prepared.prompts) / rows
            rows_left -= rows
            pooler = WindowPooler(prepared.prompts)
            with self._turn:
                if prepared.unreadable:
                    yield Batch(prepared, [], None, tokens_after, pooler)
                batches: Iterable[list[Prompt]] = self.runner.batches(list(prepared.prompts))
                if rows_left <= 0:
                    batches = _finishing_together(list(batches), self.runner.streams)
                for prompts in batches:
                    tokens_after -= _tokens(prompts)
                    yield Batch(prepared, prompts, self.runner.collate(prompts), tokens_after, pooler)

    @torch.inference_mode()
    def _launch(self, batch: Batch, views: list[View]) -> Launched:
        started = time.perf_counter()
        if not batch.prompts:
            return Launched(batch, PendingVectors({}), started)

        def launch(prompts: list[Prompt]) -> PendingVectors:
            return self.runner.launch(
                batch.collated if prompts is batch.prompts else self.runner.collate(prompts), views
            )

        pieces = within_memory(launch, batch.prompts, self._lower_budget)
        pending = pieces[0] if len(pieces) == 1 else PendingVectors.joined([piece.result() for piece in pieces])
        return Launched(batch, pending, started)

    def _lower_budget(self, too_large: list[Prompt]) -> None:
        if len(too_large) == 1:
            raise ModelError(
                f"One row of {_tokens(too_large):,} tokens doesn't fit in the device's memory. "
                "Lower --max-tokens, or use --precision nf4."
            )
        self.runner.budget = max(1, min(self.runner.budget, _tokens(too_large) // 2))
        log.info("Out of memory: going on with batches of %d tokens.", self.runner.budget)

    def _finish(self, launched: Launched) -> Encoded:
        """Wait for a batch's vectors, and check them."""
        batch = launched.batch
        window = batch.prepared.window
        if not batch.prompts:
            return Encoded(window, [], {}, [], batch.prepared.unreadable)
        vectors = launched.pending.result()
        self._pace.record(_tokens(batch.prompts), launched.started, time.perf_counter())
        self.runner.expect(self._pace.seconds_for(batch.tokens_after))
        prompts, vectors = batch.pooler.finished(batch.prompts, vectors)
        places = [batch.prepared.prompts[prompt] for prompt in prompts]
        self._check_finite(vectors, window, places)
        return Encoded(window, places, vectors, [prompt.truncated for prompt in prompts], {})

    def _check_finite(self, vectors: Vectors, window: Window, places: list[int]) -> None:
        finite = np.all([finite_rows(values) for values in vectors.values()], axis=0)
        if not finite.all():
            fix = "Use --precision bf16 or fp32" if self.model.dtype == torch.float16 else "Check the model's weights"
            row = window.names[places[finite.argmin()]]
            raise ModelError(f"The model gave NaN or infinity for {row}, so nothing was published. {fix}.")


def made_up_window(tower: str) -> Window:
    """A few rows to check a tower on."""
    rows = list(islice(made_up("image" if tower == "image" else "text"), 4))
    if tower == "joint":
        rows += [[*photo, *text] for photo, text in zip(made_up("image"), rows[:2], strict=False)]
    return Window.of(rows)


def _tokens(prompts: Iterable[Prompt]) -> int:
    return sum(prompt.tokens for prompt in prompts)


def _finishing_together(batches: list[list[Prompt]], streams: int) -> Iterator[list[Prompt]]:
    """Divide a job's last batches among the streams, so that none idles while another ends a long one."""
    yield from batches[:-streams]
    for batch in batches[-streams:]:
        size = math.ceil(len(batch) / streams)
        yield from (batch[start : start + size] for start in range(0, len(batch), size))
