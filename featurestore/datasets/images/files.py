"""Digests of local files, cached by size, mtime and ctime."""

import os
import stat
import struct
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_digest

from featurestore.datasets.digests import NOTHING, SIZE
from featurestore.datasets.images.digest_cache import Digests, remembered
from featurestore.util.progress import progress_bar

_CHUNK = 4096
_THREADS = 8
_SECOND = 10**9
_MISSING = b"missing"
_pack_stamp = struct.Struct("<qqq").pack


def file_digests(paths: Iterable[str | os.PathLike[str]], rehash: bool = False) -> Digests:
    """The xxh3-128 of each file, or None for one that is missing or can't be read."""
    names = [os.fsencode(path) for path in paths]
    digests: Digests = []
    with progress_bar("Checking files", len(names), "files") as bar:
        for start in range(0, len(names), _CHUNK):
            digests += _chunk_digests(names[start : start + _CHUNK], rehash)
            bar.update(len(digests) - start)
    return digests


def _chunk_digests(paths: Sequence[bytes], rehash: bool) -> Digests:
    """A chunk is cached as a whole too, so that a million unchanged files cost little more than their stat calls."""
    now = time.time_ns()
    here = os.fsencode(Path.cwd())
    paths = [path if path.startswith(b"/") else os.path.join(here, path) for path in paths]  # noqa: PTH118
    stamps = [_stamp(path, now) for path in paths]

    def read(indices: list[int]) -> Digests:
        return _read_all([None if stamps[index] == _MISSING else paths[index] for index in indices])

    digests: Digests = []

    def one_by_one(_: list[int]) -> Digests:
        digests.extend(remembered(paths, stamps, read, rehash))
        failed = digests.count(None) > stamps.count(_MISSING)  # a read error may pass, so it is not remembered
        return [None if failed else b"".join(digest or NOTHING for digest in digests)]

    stamp = xxh3_128_digest(b"".join(filter(None, stamps))) if all(stamps) else None
    joined = remembered([b"\0" + xxh3_128_digest(b"\0".join(paths))], [stamp], one_by_one, rehash)[0] or b""
    parts = (joined[start : start + SIZE] for start in range(0, len(joined), SIZE))
    return digests or [None if digest == NOTHING else digest for digest in parts]


def _stamp(path: bytes, now: int) -> bytes | None:
    """What changes when the file does. None for a file so new that another write could fall in the same clock tick."""
    try:
        status = os.stat(path)  # noqa: PTH116 - pathlib would double the time
    except (OSError, ValueError):
        return _MISSING
    if not stat.S_ISREG(status.st_mode):
        return _MISSING
    changed = status.st_ctime_ns
    tick = _SECOND // 50 if changed % _SECOND else 2 * _SECOND
    return None if abs(now - changed) < tick else _pack_stamp(status.st_size, status.st_mtime_ns, changed)


def _read_all(paths: list[bytes | None]) -> Digests:
    digests: Digests = [None] * len(paths)

    def read_share(first: int) -> None:
        digests[first::_THREADS] = [_read(path) if path else None for path in paths[first::_THREADS]]

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(read_share, range(min(_THREADS, len(paths)))))
    return digests


def _read(path: bytes) -> bytes | None:
    digest = xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            while block := file.read(1 << 17):
                digest.update(block)
    except OSError:
        return None
    return digest.digest()
