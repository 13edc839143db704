"""A store under a prefix of an S3 bucket."""

import random
import secrets
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from featurestore.errors import InputError, StorageError
from featurestore.store.io import forked
from featurestore.store.io.storage import Data, Entry, Storage, inside, is_plain
from featurestore.util import s3
from featurestore.util.files import TEMPORARY

if TYPE_CHECKING:
    from obstore.store import S3Store

_CHECKING = threading.Lock()
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 5.0


class Bucket(Storage):
    threads = 16

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._name, prefix = s3.split_url(self.location)
        if prefix and not is_plain(prefix):
            raise InputError("A store on S3 is s3://bucket/prefix, with no empty, '.' or '..' step in the prefix.")
        self._prefix = f"{prefix}/" if prefix else ""
        self._trusted = False

    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return b"".join(self._download(path))
        return None

    def read_into(self, path: str, buffer: memoryview) -> bool:
        end = 0
        with suppress(FileNotFoundError):
            for piece in self._download(path):
                start = end
                end = end + len(piece)
                if end > buffer.nbytes:
                    return False
                # Unlike a slice assignment, this lets other threads run.
                np.copyto(np.asarray(buffer[start:end]), np.frombuffer(piece, np.uint8))
        return end == buffer.nbytes

    def open(self, path: str) -> BinaryIO | None:
        with suppress(FileNotFoundError), ExitStack() as stack:
            file = stack.enter_context(self.scratch())
            file.writelines(self._download(path))
            file.seek(0)
            stack.pop_all()
            return file
        return None

    def write(self, path: str, data: Data | BinaryIO) -> None:
        self._check_server()
        for _ in self._attempts(path):
            if not isinstance(data, bytes | memoryview):
                data.seek(0)
            with self._client(upload=True) as client, _unless_conflict():
                client.put(self._key(path), data)
                return

    def create(self, path: str, data: bytes) -> bool:
        self._check_server()
        return self._create(path, data)

    def walk(self, folder: str) -> list[Entry]:
        if s3.is_forked():
            entries = forked.walk(self._name, self._key(folder))
            return [entry._replace(path=entry.path.removeprefix(self._prefix)) for entry in entries]
        with self._client() as client:
            return [
                Entry(item["path"].removeprefix(self._prefix), item["size"], item["last_modified"].timestamp())
                for page in client.list(self._key(folder), chunk_size=1000)
                for item in page
            ]

    def folders(self, folder: str) -> list[str]:
        with self._client() as client:
            listing = client.list_with_delimiter(self._key(folder))
        return [prefix.rpartition("/")[2] for prefix in listing["common_prefixes"]]

    def delete(self, paths: Iterable[str]) -> None:
        if keys := [self._key(path) for path in paths]:
            with self._client() as client:
                client.delete(keys)

    def scratch(self) -> BinaryIO:
        return tempfile.TemporaryFile()

    def _download(self, path: str) -> Iterator[bytes]:
        if s3.is_forked():
            yield forked.read(self._name, self._key(path))
            return
        from obstore.exceptions import GenericError

        received = 0
        options: Any = {}
        with self._client() as client:
            while True:
                reply = client.get(self._key(path), options=options)
                version = reply.meta["e_tag"]
                start = received
                try:
                    for piece in reply.stream(min_chunk_size=0):
                        received += len(piece)
                        yield piece
                    return
                except GenericError:
                    # obstore resumes a broken download only within its first minutes.
                    if received == start or not version:
                        raise
                    options = {"range": {"offset": received}, "if_match": version}

    def _key(self, path: str) -> str:
        return self._prefix + inside(path)

    @contextmanager
    def _client(self, keep_alive: bool = True, upload: bool = False) -> Iterator["S3Store"]:
        with s3.explained(self.location):
            yield s3.client_for(self.location, keep_alive, upload)[0]

    def _create(self, path: str, data: bytes) -> bool:
        # obstore gives one error for 412, "it exists", and 409, "try again". Only the object itself tells them apart.
        attempts = self._attempts(path)
        while True:
            next(attempts)
            if self._put_if_missing(path, data):
                return True
            if (found := self.read(path)) is not None:
                return found == data  # a request that is retried after its answer was lost meets its own first attempt

    def _put_if_missing(self, path: str, data: bytes) -> bool:
        # MinIO drops the connection after a refusal, and a conditional write is not retried. So each has its own.
        with self._client(keep_alive=False, upload=True) as client, _unless_conflict():
            client.put(self._key(path), data, mode="create")
            return True
        return False

    def _attempts(self, path: str) -> Iterator[None]:
        """Pace the attempts at a write that meets conflicts, and raise when they are used up."""
        yield
        for retry in range(s3.RETRIES):
            time.sleep(random.SystemRandom().uniform(0, min(FIRST_PAUSE_SECONDS * 2**retry, LONGEST_PAUSE_SECONDS)))
            yield
        raise StorageError(f"S3 keeps reporting a conflicting write to {self.location}/{path}. Run the command again.")

    def _check_server(self) -> None:
        """Some servers accept If-None-Match and overwrite anyway, which would give two writers one version."""
        with _CHECKING:
            if not self._trusted:
                self._try_to_overwrite()
                self._trusted = True

    def _try_to_overwrite(self) -> None:
        trial = f"_fstore/{secrets.token_hex(8)}{TEMPORARY}"
        self._create(trial, b"first")
        overwritten = self._put_if_missing(trial, b"second")
        with suppress(StorageError):  # a writer may lack the right to delete
            self.delete([trial])
        if overwritten:
            raise StorageError(
                f"The server of {self.location} ignores conditional writes (If-None-Match), so writers could "
                "overwrite each other. Use a server that honours them, or write to a folder and sync it."
            )


def _unless_conflict() -> AbstractContextManager[None]:
    from obstore.exceptions import AlreadyExistsError

    return suppress(AlreadyExistsError)
