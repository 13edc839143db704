"""Atomic writes: a file or folder takes its name only once it is complete. And temporary files."""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from featurestore.errors import StorageError

TEMPORARY = ".tmp"


class Scratch:
    """A temporary file at `path`, which lasts as long as this object does."""

    def __init__(self) -> None:
        handle, self.path = tempfile.mkstemp(prefix="fstore-")
        os.close(handle)
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked process leaves it to its parent
        Path(path).unlink(missing_ok=True)


def temporary_name(path: Path) -> Path:
    """An unused hidden name beside `path`, and so on the same file system."""
    return path.with_name(f".{secrets.token_hex(8)}{TEMPORARY}")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path for a file or folder, which is renamed to `path` if the block succeeds and removed if not.

    The parent folder must exist. A folder can replace only an empty folder.
    """
    temporary = temporary_name(path)
    try:
        yield temporary
        temporary.replace(path)
    except BaseException:
        if os.path.isdir(temporary):  # noqa: PTH112 (pathlib's can raise, and so hide the first error)
            shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` if the block succeeds. Missing parent folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as temporary, temporary.open("xb") as file:
        yield file


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """`atomic_write` for a file that the user named with --out: a refused write is a `StorageError`."""
    try:
        with atomic_write(path) as file:
            yield file
    except OSError as error:
        raise StorageError(f"Can't write {path}: {error.strerror}. Choose another --out.") from error
