"""How a writer shows that it is alive."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from featurestore.errors import StorageError
from featurestore.store.io.storage import Storage

BEAT_SECONDS = 10.0
EXPIRY_SECONDS = 300.0


def expired(modified: float) -> bool:
    return time.time() - modified > EXPIRY_SECONDS


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Do something at intervals in the background. A write that is refused is tried again the next time."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            with suppress(StorageError):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def heartbeat(storage: Storage, path: str) -> Iterator[None]:
    """Keep a file's modification time fresh."""
    with repeating(lambda: storage.write(path, b"alive\n"), BEAT_SECONDS):
        yield
