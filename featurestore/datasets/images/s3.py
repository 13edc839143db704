"""Images at s3:// URLs. Their digests are cached by ETag, so an unchanged object is downloaded once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from xxhash import xxh3_128

from featurestore.datasets import limits
from featurestore.datasets.cells import UnreadableImage
from featurestore.datasets.images.digest_cache import Digests, remembered
from featurestore.util import s3
from featurestore.util.progress import progress_bar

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
    bucket, key = s3.client_for(url)
    try:
        with s3.explained(url):
            return ask(bucket, key)
    except (FileNotFoundError, ValueError):  # obstore refuses a key such as a//b with a ValueError
        return None
