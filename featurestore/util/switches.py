"""Changing other libraries' settings for a while, also from calls that overlap on several threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


def swap(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until `undo` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


class Switch:
    """Keeps a process-wide setting changed for as long as any call needs it, and then restores it.

    `change(value)` is a context manager that sets and restores. While calls disagree, the lowest value holds.
    """

    def __init__(self, change: Callable[[int], AbstractContextManager[object]]) -> None:
        self._change = change
        self._wanted: list[int] = []
        self._current: int | None = None
        self._restore = ExitStack()
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, value: int = 0) -> Iterator[None]:
        try:
            with self._lock:
                self._wanted.append(value)
                self._update()
            yield
        finally:
            with self._lock:
                self._wanted.remove(value)
                self._update()

    def _update(self) -> None:
        value = min(self._wanted, default=None)
        if value == self._current:
            return
        self._restore.close()
        self._current = value
        if value is not None:
            self._restore.enter_context(self._change(value))
