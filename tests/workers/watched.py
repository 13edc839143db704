"""Workers that a test can watch, hold and break. As a program, this is `fstore` with watched workers."""

import json
import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

import featurestore
from featurestore.engine.rows.windows import Encoded
from featurestore.engine.workers import driver
from featurestore.engine.workers.worker import Worker

FREE_TASKS = 2


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Watched(Worker):
    """After its first tasks, it waits for the file `go` beside the store. It notes there what it has finished."""

    def __init__(self, assignment):
        super().__init__(assignment)
        self.folder = Path(assignment.store).parent
        self.tasks = []

    def __call__(self, row):
        self.tasks.append(row)
        if len(self.tasks) > FREE_TASKS:
            (self.folder / f"{os.getpid()}.held").touch()
            wait_for((self.folder / "go").exists)
        result = super().__call__(row)
        with (self.folder / f"{os.getpid()}.done").open("a") as notes:
            notes.write(f"{json.loads(result['report'])['computed']}\n")
        return result


class Copying:
    """In place of a model, which takes seconds to import: it copies vectors from the store `alone`."""

    provenance = dict(backend="torch", device="cpu")  # noqa: RUF012

    def __init__(self, assignment):
        alone = featurestore.open(Path(assignment.store).with_name("alone"))
        self.stored = alone.reusable(assignment.settings.recipe.fingerprint)
        self.lock = threading.Lock()

    def embed(self, windows, views, rows):
        for window in windows:
            with self.lock:
                vectors = {view: np.concatenate(list(self.stored.blocks(window.digests, view))) for view in views}
            yield Encoded(window, list(range(len(window.rows))), vectors, [False] * len(window.rows), {})


class WatchedCopier(Watched):
    def load(self):
        return Copying(self.assignment)


class Buggy(Worker):
    def load(self):
        raise ZeroDivisionError("a bug")


class WithACopyOfTheStore(Worker):
    def __init__(self, assignment):
        super().__init__(replace(assignment, store=assignment.store + "-copy"))


class WithoutImages(Worker):
    def __init__(self, assignment):
        for image in Path(assignment.store).parent.glob("*.png"):
            image.unlink()
        super().__init__(assignment)


class WithoutModel(Worker):
    def __init__(self, assignment):
        shutil.rmtree(assignment.settings.source)
        super().__init__(assignment)


class WithALeakingKernel(Worker):
    def load(self):
        import pytest

        from tests.engine.flash import use_flash

        use_flash(pytest.MonkeyPatch(), "leak")
        return super().load()


class Dying(Worker):
    def load(self):
        return None

    def __call__(self, row):
        os._exit(1)


if __name__ == "__main__":
    from featurestore.cli import main
    from tests.workers import watched

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    driver.Worker = watched.WatchedCopier
    main()
