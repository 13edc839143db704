"""Running workers as processes on this machine.

Each is a fresh interpreter that runs `serve`, so the user's script is never imported again, as `multiprocessing` would.
It takes tasks on its stdin and answers on its stdout. It ends when its stdin closes, so it never outlives the driver.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import IO, Any

from featurestore.engine.workers.layout import Layout
from featurestore.engine.workers.worker import IN_FLIGHT, Assignment, Message, Worker, kept_dying
from featurestore.errors import ModelError

PROGRAM = f"from {__name__} import serve; serve()"


def results(
    worker: type[Worker], assignment: Assignment, tasks: list[Message], layout: Layout, restarts: int
) -> Generator[Message, None, None]:
    """Yield each task's result as it arrives. Closing the generator ends the workers."""
    pool = _Pool(worker, assignment, tasks, restarts)
    count = min(layout.workers, len(tasks))
    with ThreadPoolExecutor(count) as supervisors:
        try:
            for number in range(count):
                supervisors.submit(pool.supervise, worker_variables(layout, number))
            for _ in tasks:
                outcome = pool.outcomes.get()
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
        finally:
            pool.stop()


def worker_variables(layout: Layout, number: int) -> dict[str, str]:
    """A worker's environment: the driver's, with its import path, a share of the cores and one of its GPUs."""
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder) or os.curdir for folder in sys.path),
        "OMP_NUM_THREADS": str(layout.cores),
    }
    if layout.device == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number].strip() if visible else str(number)
    return variables


class _Pool:
    """The driver's side: the tasks that are left, and the processes that take them."""

    def __init__(self, worker: type[Worker], assignment: Assignment, tasks: list[Message], restarts: int) -> None:
        self.outcomes: SimpleQueue[Message | Exception] = SimpleQueue()
        self._setup = (worker, assignment)
        self._tasks = deque(enumerate(tasks))
        self._restarts = restarts
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stopped = False
        self._lock = threading.Lock()

    def supervise(self, variables: dict[str, str]) -> None:
        """Keep one worker busy until no task is left. One that dies is started again, with its unfinished tasks."""
        unfinished: dict[int, Message] = {}
        try:
            for _ in range(1 + self._restarts):
                with suppress(EOFError, pickle.UnpicklingError), self._started(variables) as (inbox, outbox):
                    return self._feed(inbox, outbox, unfinished)
            raise kept_dying()
        except Exception as error:
            self.outcomes.put(error)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._processes:
                process.kill()

    @contextmanager
    def _started(self, variables: dict[str, str]) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        with self._lock:
            if self._stopped:
                raise EOFError
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches the driver alone
            )
            self._processes.append(process)
        assert process.stdin and process.stdout
        try:
            yield process.stdin, process.stdout
        finally:
            process.kill()
            process.wait()
            process.stdout.close()
            with suppress(OSError):
                process.stdin.close()

    def _feed(self, inbox: IO[bytes], outbox: IO[bytes], unfinished: dict[int, Message]) -> None:
        _send(inbox, self._setup)
        for task in unfinished.items():
            _send(inbox, task)
        while True:
            with suppress(IndexError):  # no task is left
                while len(unfinished) < IN_FLIGHT:
                    number, message = self._tasks.popleft()
                    unfinished[number] = message
                    _send(inbox, (number, message))
            if not unfinished:
                return
            number, result = pickle.load(outbox)
            if number is None:
                raise ModelError(f"A worker failed: {result.splitlines()[-1]}") from RuntimeError(result)
            del unfinished[number]
            self.outcomes.put(result)


def _send(pipe: IO[bytes], message: object) -> None:
    with suppress(OSError):  # the other side has ended, which the next read shows
        pipe.write(pickle.dumps(message))
        pipe.flush()


def serve() -> None:
    """The worker's side: load the model, and answer tasks until the driver closes the pipe or is killed."""
    outbox = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not mix with the answers
    sending = threading.Lock()

    def answer(number: int | None, result: Any) -> None:
        with sending:
            _send(outbox, (number, result))

    def run(number: int, task: Message) -> None:
        try:
            answer(number, loading.result()(task))
        except BaseException:
            answer(None, traceback.format_exc())

    # This thread only reads, so it notices the driver's end even while the model loads.
    try:
        worker, assignment = pickle.load(sys.stdin.buffer)
        loading = ThreadPoolExecutor(1).submit(worker, assignment)
        threads = ThreadPoolExecutor(IN_FLIGHT)
        while True:
            threads.submit(run, *pickle.load(sys.stdin.buffer))
    except Exception:
        answer(None, traceback.format_exc())
    finally:
        os._exit(0)
