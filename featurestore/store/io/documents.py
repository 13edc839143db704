"""Digests, and JSON documents that are sealed against damage and against being moved."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, BinaryIO

import xxhash

from featurestore.errors import DamagedError
from featurestore.store.io.storage import Data, Storage

Document = dict[str, Any]

_OPENING = b'{"seal": "'
_BODY_START = len(_OPENING) + 32


class DamagedFileError(DamagedError):
    def __init__(self, path: str, advice: str = "Run `fstore verify` to see how to repair it.") -> None:
        super().__init__(path, advice)
        self.path = path

    def __str__(self) -> str:
        return "{} is damaged or missing. {}".format(*self.args)


def digest(data: Data) -> str:
    return xxhash.xxh3_128(data).hexdigest()


def file_digest(file: BinaryIO) -> str:
    """The digest of a whole file, which is left at its start."""
    state = xxhash.xxh3_128()
    file.seek(0)
    while block := file.read(1 << 20):
        state.update(block)
    file.seek(0)
    return state.hexdigest()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def seal(path: str, document: Mapping[str, Any]) -> bytes:
    """JSON whose first field is the digest of its path and of all the bytes after that digest."""
    body = b'", ' + json.dumps({"created": now(), **document}).encode()[1:] + b"\n"
    return _OPENING + digest(path.encode() + body).encode() + body


def read_document(storage: Storage, path: str) -> Document | None:
    """None if the file is missing, or still empty."""
    if not (data := storage.read(path)):
        return None
    if data[:_BODY_START] != _OPENING + digest(path.encode() + data[_BODY_START:]).encode():
        raise DamagedFileError(path)
    with well_formed(path):
        document: Document = json.loads(data)
    del document["seal"]
    return document


def read_checked(storage: Storage, path: str, expected: str, advice: str) -> bytes:
    data = storage.read(path)
    if data is None or digest(data) != expected:
        raise DamagedFileError(path, advice)
    return data


@contextmanager
def well_formed(path: str) -> Iterator[None]:
    """A seal can be forged, so a sealed document may still hold nonsense."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise DamagedFileError(path) from error
