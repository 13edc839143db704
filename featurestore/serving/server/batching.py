"""Joining concurrent requests into batches, on threads beside the event loop."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from featurestore.serving.server import limits
from featurestore.serving.server.messages import Refusal

Result = TypeVar("Result")
Work = Callable[[list[Any]], Sequence[Any]]  # rows -> a result for each

LARGEST_BATCH = 128  # rows, unless one request alone has more


class _Job(NamedTuple):
    rows: Sequence[Any]
    reply: asyncio.Future[Any]


class Batcher:
    """Runs the rows that have arrived for one kind of work together. A free thread never waits for more to come."""

    def __init__(self, threads: int, on_batch: Callable[[int], object]) -> None:
        self.accepted_rows = 0  # waiting or running; only the event loop changes it
        self._on_batch = on_batch
        self._waiting: dict[Work, deque[_Job]] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    async def run(self, work: Work, rows: Sequence[Any]) -> Sequence[Any]:
        """The results of some rows. They may share a batch with others that name the same `work`."""
        if self.accepted_rows + len(rows) > limits.QUEUED_ROWS:
            raise Refusal(429, "The queue is full. Try again in a moment.", "queue_full")
        job = _Job(rows, asyncio.get_running_loop().create_future())
        self.accepted_rows += len(rows)
        with self._changed:
            self._waiting.setdefault(work, deque()).append(job)
            self._changed.notify()
        return await job.reply

    async def call(self, function: Callable[[], Result]) -> Result:
        """The result of a call that takes its turn in the queue, and shares no batch."""
        return (await self.run(lambda _: [function()], [None]))[0]

    def close(self) -> None:
        """Finish what was accepted, and end the threads."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while self._serve_batch():
            pass

    def _serve_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._waiting:
                return False
            work, jobs = self._next_batch()
        self._on_batch(sum(len(job.rows) for job in jobs))
        outcomes = _outcomes(work, jobs)
        with suppress(RuntimeError):  # the loop has been closed by force
            jobs[0].reply.get_loop().call_soon_threadsafe(self._deliver, jobs, outcomes)
        return True

    def _next_batch(self) -> tuple[Work, list[_Job]]:
        """The work that has waited longest, with no more than this thread's share, so that the others have some."""
        work = next(iter(self._waiting))
        queue = self._waiting.pop(work)
        room = min(LARGEST_BATCH, math.ceil(self.accepted_rows / len(self._threads)))
        jobs = [queue.popleft()]
        room -= len(jobs[0].rows)
        while queue and len(queue[0].rows) <= room:
            jobs.append(queue.popleft())
            room -= len(jobs[-1].rows)
        if queue:
            self._waiting[work] = queue
        return work, jobs

    def _deliver(self, jobs: list[_Job], outcomes: list[Any]) -> None:
        for job, outcome in zip(jobs, outcomes, strict=True):
            self.accepted_rows -= len(job.rows)
            if job.reply.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.reply.set_exception(outcome)
            else:
                job.reply.set_result(outcome)


def _outcomes(work: Work, jobs: list[_Job]) -> list[Any]:
    """Each job's results, or its error. After an error each is run alone, so that it fails only its own request."""
    try:
        results = iter(work([row for job in jobs for row in job.rows]))
        return [[next(results) for _ in job.rows] for job in jobs]
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    return [outcome for job in jobs for outcome in _outcomes(work, [job])]
