"""Running a job on the fastest path that proves itself here, and on a plainer one when that fails."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from featurestore.engine.torch.backend import DISABLE, ONE_ROW, ComputePath, compiler_settings
from featurestore.engine.torch.checking.check import PathCheck
from featurestore.engine.torch.pending import PendingVectors
from featurestore.engine.torch.runners import Runner
from featurestore.errors import FstoreError, ModelError, reason_of, warn
from featurestore.models.base import Prompt
from featurestore.models.views import View
from featurestore.util.batching import is_out_of_memory

log = logging.getLogger(__name__)

COMPILE_SECONDS = 20.0  # for a model's layers, with the check that follows
COMPILE_SAVING = 0.2  # of the model's time
EIGHT_BIT_COMPILE_SAVING = 0.5  # their scaling is slow until it is fused


class Collated(NamedTuple):
    prompts: Sequence[Prompt]
    runner: Runner
    batch: Any  # what that runner made of the prompts


class CheckedRunner(Runner):
    """Hands batches to the runner of a path that has passed the check. `current` is that runner."""

    current: Runner
    path: ComputePath
    compile_next = False  # whether the next batch finds the layers compiled

    def __init__(self, check: PathCheck) -> None:
        super().__init__(check.backend.model, check.backend.budget)
        self.streams = check.backend.streams
        self._check = check
        self._backend = check.backend
        self._failed: list[str] = []
        self._remembered = False  # whether the current path passed in an earlier process, and wasn't run again
        self._seconds = 0.0
        self._compile_seconds = 0.0
        self._may_compile = True
        self._free_streams = threading.Semaphore(self.streams)
        self._switching = threading.Lock()
        self._warn(self._take_first_passing(self._backend.paths()))

    def batches(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        self.current.budget = self.budget
        return self.current.batches(prompts)

    def collate(self, prompts: Sequence[Prompt]) -> Collated:
        runner = self.current
        return Collated(prompts, runner, runner.collate(prompts))

    def expect(self, seconds: float) -> None:
        eight_bit = self.model.recipe.precision in ("int8", "fp8")
        saving = EIGHT_BIT_COMPILE_SAVING if eight_bit else COMPILE_SAVING
        if self._may_compile and saving * seconds > COMPILE_SECONDS:
            self._may_compile = False
            self.compile_next = True

    def launch(self, batch: Collated, views: Sequence[View]) -> PendingVectors:
        if self.compile_next:
            self.compile()
        problems: list[str] = []
        while True:
            with self._free_streams:
                runner = self.current
                try:
                    pending = self._launch_on(runner, batch, views)
                    break
                except Exception as error:
                    if isinstance(error, FstoreError) or is_out_of_memory(error):
                        raise
                    if self.path == ONE_ROW:
                        raise self._cannot_run(error) from error
                    problem = _raised(self.path, error)
            problems += self._step_down(runner, problem)
        self._warn(problems)
        return pending

    def compile(self) -> None:
        """Compile the layers, where that can help, and keep them if they pass the check."""
        with self._all_streams():
            self.compile_next = False
            self._may_compile = False
            if compiled := self._backend.compiled(self.path):
                log.info("Compiling the model's layers, which takes some seconds once.")
                self._warn(self._take_first_passing([compiled, *self._paths_from(self.path)]))

    def _launch_on(self, runner: Runner, batch: Collated, views: Sequence[View]) -> PendingVectors:
        runner.budget = self.budget
        with compiler_settings(self.path):
            return runner.launch(batch.batch if runner is batch.runner else runner.collate(batch.prompts), views)

    def _step_down(self, failed: Runner, problem: str) -> list[str]:
        """Leave a path that raised in the middle of a job, unless another stream has already left it."""
        with self._all_streams():
            if self.current is not failed:
                return []
            self._failed.append(str(self.path))
            self._may_compile = False
            plainer = [path for path in self._paths_from(self.path) if path != self.path]
            return [problem, *self._take_first_passing(plainer)]

    def _paths_from(self, path: ComputePath) -> list[ComputePath]:
        """This path, uncompiled, and all that are plainer."""
        paths = self._backend.paths()
        return paths[paths.index(ComputePath(path.batching, path.kernels)) :]

    def _take_first_passing(self, paths: Sequence[ComputePath]) -> list[str]:
        """Switch to the first of these paths that passes. Gives what was wrong with those before it."""
        started = time.perf_counter()
        problems = []
        for path in paths:
            outcome = self._try(path)
            if isinstance(outcome, float):
                break
            problems.append(outcome)
            self._failed.append(str(path))
        seconds = time.perf_counter() - started
        self._seconds += seconds
        if paths[0].compiled:
            self._compile_seconds = seconds
        self.provenance["check"] = {
            "path": str(self.path),
            "error": outcome,
            "remembered": self._remembered,
            "tolerance": self._check.tolerance,
            "failed": list(self._failed),
            "seconds": round(self._seconds, 3),
            "compile_seconds": round(self._compile_seconds, 3),
        }
        if self.model.depth is not None:
            self.provenance["depth"] = self.model.depth
        return problems

    def _try(self, path: ComputePath) -> float | str:
        """Switch to a path. Gives its error if it passes, or else what is wrong with it."""
        error = 0.0 if path == ONE_ROW else self._check.remembered(path)
        self._remembered = path != ONE_ROW and error is not None
        try:
            if error is None:
                self._check.plain_vectors()
        except FstoreError:
            raise
        except Exception as failure:
            raise self._cannot_run(failure) from failure
        try:
            self.current = self._backend.use(path)
            self.path = path
            if error is None:
                error = self._check.measure(path, self.current)
        except Exception as failure:
            return _raised(path, failure)
        if error > self._check.tolerance:
            return f"{path} is off by {error:.2g}, where {self._check.tolerance:g} passes"
        return error

    def _cannot_run(self, error: Exception) -> ModelError:
        if is_out_of_memory(error):
            return ModelError("One row doesn't fit in the device's memory. Lower --max-tokens, or use --precision nf4.")
        # After some errors, CUDA refuses all further work in the process.
        fix = f" A faster path failed first; set {DISABLE}=compiled,flash to skip it." if self._failed else ""
        return ModelError(
            f"{self.model.checkpoint.source} can't run on {self.model.device}, even one row at a time, so nothing was "
            f"published: {_one_line(error)}.{fix or ' Try another --device or --precision.'}"
        )

    def _warn(self, problems: Sequence[str]) -> None:
        if problems:
            warn(f"Going on with the slower {self.path} path, since on this machine {', and '.join(problems)}.")

    @contextmanager
    def _all_streams(self) -> Iterator[None]:
        """Wait until no batch is in the network, and keep all out."""
        with self._switching, ExitStack() as held:
            for _ in range(self.streams):
                held.enter_context(self._free_streams)
            yield


def _raised(path: ComputePath, error: Exception) -> str:
    return f"{path} raised {_one_line(error)}"


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {reason_of(error)}"
