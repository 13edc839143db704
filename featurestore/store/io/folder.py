"""A store in a folder. It needs exclusive creation and renaming, but no locks or hard links."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from featurestore.errors import StorageError
from featurestore.store.io.storage import Data, Entry, Item, Result, Storage, inside
from featurestore.util.files import atomic_path

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class _TakenError(Exception):
    """Another writer has created the file."""


class Folder(Storage):
    """Storage on a local or network file system."""

    threads = 4

    def __init__(self, location: str) -> None:
        self.root = Path(location).expanduser().resolve()
        self.location = str(self.root)

    def open(self, path: str) -> BinaryIO | None:
        target = f"{self.location}/{inside(path)}"
        with self._explained("read"), suppress(FileNotFoundError, NotADirectoryError):
            # A pipe or a device in a file's place would never end.
            if stat.S_ISREG(os.stat(target).st_mode):  # noqa: PTH116 (pathlib would double the time of a listing)
                return open(target, "rb")  # noqa: PTH123
        return None

    def read(self, path: str) -> bytes | None:
        if not (file := self.open(path)):
            return None
        with self._explained("read"), file:
            return file.read()

    def read_into(self, path: str, buffer: memoryview) -> bool:
        if not (file := self.open(path)):
            return False
        with self._explained("read"), file:
            return os.fstat(file.fileno()).st_size == buffer.nbytes == file.readinto(buffer)  # type: ignore[attr-defined]

    def write(self, path: str, data: Data | BinaryIO) -> None:
        with self._writing(path, data):
            pass

    def create(self, path: str, data: bytes) -> bool:
        with suppress(_TakenError), self._writing(path, data) as target:
            try:
                target.touch(exist_ok=False)
            except FileExistsError:
                raise _TakenError from None
            return True
        return False

    def touch(self, path: str, spare: str) -> None:
        target = self._writable(path)
        with self._explained("write to"):
            try:
                with suppress(FileExistsError):
                    target.touch(exist_ok=False)
            except OSError as error:
                if error.errno not in _NO_SPACE:
                    raise
                self._writable(spare).replace(target)
            _sync(target.parent, tolerated=_NO_SPACE)

    def walk(self, folder: str) -> list[Entry]:
        entries = []
        pending = [inside(folder)]
        while pending:
            parent = pending.pop()
            for child in self._children(parent):
                if child.is_dir(follow_symlinks=False):
                    pending.append(f"{parent}/{child.name}")
                    continue
                with suppress(FileNotFoundError):
                    status = child.stat(follow_symlinks=False)
                    entries.append(Entry(f"{parent}/{child.name}", status.st_size, status.st_mtime))
        return entries

    def folders(self, folder: str) -> list[str]:
        return [child.name for child in self._children(inside(folder)) if child.is_dir()]

    def delete(self, paths: Iterable[str]) -> None:
        targets = [self._writable(path) for path in paths]
        with self._explained("delete from"):
            for target in targets:
                target.unlink(missing_ok=True)
        for folder in {target.parent for target in targets}:
            with suppress(OSError):  # raised by the first folder that still holds something
                while folder != self.root:
                    folder.rmdir()
                    folder = folder.parent

    def scratch(self) -> BinaryIO:
        with self._explained("write to"):
            return tempfile.TemporaryFile(dir=self.root)

    def free_bytes(self) -> int:
        with self._explained("read"):
            return shutil.disk_usage(self.root).free

    def map_small(self, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterable[Result]:
        return map(read, items)

    def _children(self, folder: str) -> list[os.DirEntry[str]]:
        with self._explained("read"), suppress(FileNotFoundError, NotADirectoryError):
            return list(os.scandir(f"{self.location}/{folder}"))
        return []

    def _writable(self, path: str) -> Path:
        target = self.root / inside(path)
        if not Path(os.path.realpath(target.parent)).is_relative_to(self.root):
            raise StorageError(f"A link leads {target.parent} out of the store. Put the folder itself in its place.")
        return target

    @contextmanager
    def _writing(self, path: str, data: Data | BinaryIO) -> Iterator[Path]:
        """Write a file atomically and durably. The block runs once the data is on disk, just before the rename."""
        target = self._writable(path)
        with self._explained("write to"):
            with atomic_path(target) as temporary:
                with _new_file(temporary) as file:
                    if isinstance(data, bytes | memoryview):
                        file.write(data)
                    else:
                        shutil.copyfileobj(data, file)
                    file.flush()
                    os.fsync(file.fileno())
                yield target
            _sync(target.parent)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Can't {verb} the store {self.location}: {error.strerror}. "
                "Check its disk's free space and its permissions, or choose another --store."
            ) from error


def _new_file(path: Path) -> BinaryIO:
    # Another process may prune the empty folder before the file is in it.
    for _ in range(10):
        with suppress(FileNotFoundError):
            _make_folder(path.parent)
            return path.open("xb")
    return path.open("xb")


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path, tolerated: tuple[int, ...] = ()) -> None:
    """Make the folder's entries durable, on the systems that can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL, errno.ENOTSUP, *tolerated):
            raise
