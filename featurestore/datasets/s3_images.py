"""Images at s3:// URLs. Their digests are cached by ETag, so an unchanged object is downloaded once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from xxhash import xxh3_128

from featurestore.errors import StorageError
from featurestore.progress import progress_bar

from . import limits
from .cells import UnreadableImage
from .memo import Digests, remembered

_CHUNK = 4096
_THREADS = 32
T = TypeVar("T")


def object_digests(urls: Sequence[str], rehash: bool = False) -> Digests:
    """The xxh3-128 of each object, or None for one that is missing."""
    digests: Digests = []
    with ThreadPoolExecutor(_THREADS) as threads, progress_bar("Checking S3", len(urls), "images") as bar:
        for start in range(0, len(urls), _CHUNK):
            digests += _chunk_digests(urls[start : start + _CHUNK], threads, rehash)
            bar.update(len(digests) - start)
    return digests


def read_object(url: str) -> bytes | None:
    def read(bucket: Any, key: str) -> bytes:
        reply = bucket.get(key)
        if reply.meta["size"] > limits.IMAGE_BYTES:
            raise UnreadableImage(f"the file is over the limit of {limits.IMAGE_BYTES:,} bytes")
        return bytes(reply.bytes())

    return _request(url, read)


def _chunk_digests(urls: Sequence[str], threads: ThreadPoolExecutor, rehash: bool) -> Digests:
    stamps = list(threads.map(lambda url: _request(url, _stamp), urls))

    def download(indices: list[int]) -> Digests:
        return list(threads.map(lambda index: stamps[index] and _request(urls[index], _digest), indices))

    return remembered([url.encode() for url in urls], stamps, download, rehash)


def _stamp(bucket: Any, key: str) -> bytes:
    meta = bucket.head(key)
    return f"{meta['e_tag'] or meta['last_modified']} {meta['size']}".encode()


def _digest(bucket: Any, key: str) -> bytes:
    digest = xxh3_128()
    for block in bucket.get(key).stream():
        digest.update(block)
    return digest.digest()


def _request(url: str, ask: Callable[[Any, str], T]) -> T | None:
    name, _, key = url.removeprefix("s3://").partition("/")
    bucket = _bucket(name, tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))
    from obstore.exceptions import BaseError

    try:
        return ask(bucket, key)
    except (FileNotFoundError, ValueError):
        return None
    except (BaseError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise StorageError(f"{url} can't be read: {reason}\nCheck the AWS credentials and endpoint.") from error


@cache
def _bucket(name: str, settings: object) -> Any:
    """One connection pool per bucket, for as long as the AWS variables stay the same."""
    from featurestore.s3 import s3_store

    return s3_store(f"s3://{name}")
