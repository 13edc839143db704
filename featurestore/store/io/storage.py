"""What the store asks of a place that keeps bytes."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, TypeVar

from featurestore.errors import DamagedError

Item = TypeVar("Item")
Result = TypeVar("Result")
Data = bytes | memoryview


class Entry(NamedTuple):
    path: str
    size: int
    modified: float


class Storage(ABC):
    """Files by their path from the store's root. A refusal by the disk or the server is a StorageError."""

    location: str
    threads: int

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """The whole file, or None if it is missing."""

    @abstractmethod
    def read_into(self, path: str, buffer: memoryview) -> bool:
        """Fill the buffer. False if the file is missing or has another size."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO | None:
        """A seekable file on this machine, or None if it is missing."""

    @abstractmethod
    def write(self, path: str, data: Data | BinaryIO) -> None:
        """Replace the file, all at once and durably."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Write the file unless it exists, and say who won. Others may see it empty at first, but never in part."""

    @abstractmethod
    def walk(self, folder: str) -> list[Entry]:
        """Every file below a folder."""

    @abstractmethod
    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly inside a folder."""

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> None:
        """Delete the files that exist."""

    @abstractmethod
    def scratch(self) -> BinaryIO:
        """A nameless file for data on its way into the store."""

    def free_bytes(self) -> int | None:
        """How much more fits, where that has a limit."""
        return None

    def touch(self, path: str, spare: str) -> None:
        """Make sure that a file exists, whatever it holds. A full disk may rename the file `spare` to it."""
        self.write(path, b"")

    def erase(self, folder: str) -> None:
        self.delete(entry.path for entry in self.walk(folder))

    def map(self, work: Callable[[Item], Result], items: Iterable[Item], threads: int = 0) -> Iterator[Result]:
        """Results in order, from concurrent calls that never run far ahead of the consumer."""
        threads = threads or self.threads
        pending: collections.deque[Future[Result]] = collections.deque()
        # The threads end with the call, since a lasting pool would hang in a forked process.
        executor = ThreadPoolExecutor(threads)
        abandoned = False
        try:
            for item in items:
                pending.append(executor.submit(work, item))
                if len(pending) >= 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except GeneratorExit:
            abandoned = True  # this may be the garbage collector, where joining a thread can deadlock
            raise
        finally:
            executor.shutdown(wait=not abandoned, cancel_futures=True)

    def each(self, work: Callable[[Item], object], items: Iterable[Item]) -> None:
        collections.deque(self.map(work, items), maxlen=0)

    def map_small(self, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterable[Result]:
        """`map` for reads of small files, where threads only pay across a network."""
        return self.map(read, items)


def is_plain(path: str) -> bool:
    return path.isprintable() and {"", ".", ".."}.isdisjoint(path.split("/"))


def inside(path: str) -> str:
    """Paths also come from stored documents, which a stranger may have written."""
    if not is_plain(path) or "\\" in path:
        raise DamagedError(f"The store names the path {path!r}, which is not inside it. Restore it from a copy.")
    return path
