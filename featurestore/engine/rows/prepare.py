"""Step 2: decode, resize and tokenize on threads, a little ahead of the model."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from featurestore.datasets import ImageRef, UnreadableImage, open_image
from featurestore.engine.rows.long_rows import in_windows
from featurestore.engine.rows.rejection import picture_or_reason, prompts_or_reasons
from featurestore.engine.rows.windows import Window
from featurestore.models.base import Model, Picture, Prompt
from featurestore.util.switches import Switch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Prepared(NamedTuple):
    window: Window
    prompts: dict[Prompt, int]  # with the place of each one's row in the window; a long text may have several
    unreadable: dict[int, str]


class Preparer:
    """Prepares windows in order. An image that two windows in a row show is prepared once."""

    def __init__(self, model: Model, threads: Executor) -> None:
        self.model = model
        self.threads = threads
        self.pictures: dict[ImageRef, Future[Picture | str]] = {}

    def __call__(self, window: Window) -> Prepared:
        images = dict.fromkeys(cell for row in window.rows for cell in row if isinstance(cell, ImageRef))
        self.pictures = {
            image: self.pictures.get(image) or self.threads.submit(prepare_image, self.model, image) for image in images
        }
        outcomes = {image: picture.result() for image, picture in self.pictures.items()}
        problems = {image: reason for image, reason in outcomes.items() if isinstance(reason, str)}
        rows = {}
        unreadable = {}
        for place, row in enumerate(window.rows):
            if problems and (bad := [problems[cell] for cell in row if cell in problems]):
                unreadable[place] = bad[0]
            else:
                rows[place] = [cell if isinstance(cell, str) else outcomes[cell] for cell in row]
        prompts: dict[Prompt, int] = {}
        made = prompts_or_reasons(self.model, list(rows.values()), self.model.recipe.template)
        for (place, cells), outcome in zip(rows.items(), made, strict=True):
            if isinstance(outcome, str):
                unreadable[place] = outcome
            else:
                prompts |= dict.fromkeys(in_windows(self.model, cells, outcome), place)
        return Prepared(window, prompts, unreadable)


def prepare_image(model: Model, image: ImageRef) -> Picture | str:
    """An image as the model takes it, or else the reason why it can't be shown."""
    try:
        decoded = open_image(image)
    except UnreadableImage as problem:
        return str(problem)
    picture = picture_or_reason(model, decoded)
    if isinstance(picture, Picture) and model.device.type == "cuda":
        picture.pixels = {name: tensor.pin_memory() for name, tensor in picture.pixels.items()}
    return picture


@Switch
@contextmanager
def _keeping_thread_count(_: int) -> Iterator[None]:
    """Restore torch's thread count, since setting one thread's also sets that of every thread that starts later."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


def thread_pool(count: int, torch_threads: int = 1) -> ThreadPoolExecutor:
    """Start threads that each use `torch_threads` cores. They end when the pool is shut down or collected."""
    all_started = threading.Barrier(count)

    def limit_cores() -> None:
        torch.get_num_threads()  # sets this thread up from the shared count now, so that nothing resets it later
        torch.set_num_threads(torch_threads)
        all_started.wait()  # so that each thread gets one of these tasks

    pool = ThreadPoolExecutor(count)
    with _keeping_thread_count():
        try:
            for started in [pool.submit(limit_cores) for _ in range(count)]:
                started.result()
        finally:
            all_started.abort()
    return pool


@contextmanager
def threads(count: int, torch_threads: int = 1) -> Iterator[Executor]:
    """A `thread_pool` that drops what is queued when it closes."""
    pool = thread_pool(count, torch_threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(
    pool: Executor, task: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Generator[Result, None, None]:
    """`map`, with at most `depth` tasks running or waiting beyond the result that is handed out.

    Closing it drops the tasks that wait, and waits for those that run.
    """
    queue: deque[Future[Any]] = deque()
    try:
        for item in items:
            queue.append(pool.submit(task, item))
            if len(queue) > depth:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        wait([future for future in queue if not future.cancel()])
