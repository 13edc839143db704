"""Fetch images from http(s) URLs into the user's cache, where they stay for the next run."""

import csv
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2 as httpx
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from featurestore.cache import cache_folder
from featurestore.progress import progress_bar

from . import limits
from .cells import is_url
from .images import looks_like_image
from .locations import fresh_digests
from .table import Table, factorize

log = logging.getLogger(__name__)

_THREADS = 16
_CHUNK = 4096
_SILENCE_SECONDS = 15
_SHOWN_FAILURES = 5


def with_downloads(table: Table, columns: Sequence[str], download: bool) -> Table:
    """Replace each URL by the path of its copy, if it has one. Only `download` uses the network."""
    cells = {column: factorize(table.column(f"path:{column}")) for column in columns}
    urls = list(dict.fromkeys(path for paths, _ in cells.values() for path in paths if path and is_url(path)))
    if not urls:
        return table
    folder = cache_folder("downloads").absolute()
    if download:
        _report(_fetch_all([url for url in urls if not _copy(folder, url).exists()], folder), folder)
    copies = {url: str(copy) for url in urls if (copy := _copy(folder, url)).exists()}
    moved = {
        f"path:{column}": pa.array([copies.get(path, path) for path in paths], pa.string()).take(codes)
        for column, (paths, codes) in cells.items()
    }
    return fresh_digests(table.replacing(moved), columns)


def _copy(folder: Path, url: str) -> Path:
    name = xxh3_128_hexdigest(url.encode())
    return folder / name[:2] / name


def _fetch_all(urls: Sequence[str], folder: Path) -> dict[str, str]:
    """The reason for each URL that failed."""
    failures = {}
    # Uncompressed, so that the size limit counts the bytes that are really kept.
    headers = {"User-Agent": "fstore", "Accept-Encoding": "identity"}
    with (
        httpx.Client(headers=headers, timeout=_SILENCE_SECONDS, max_redirects=10) as client,
        ThreadPoolExecutor(_THREADS) as threads,
        progress_bar("Downloading", len(urls), "images") as bar,
    ):
        for start in range(0, len(urls), _CHUNK):
            chunk = urls[start : start + _CHUNK]
            for url, reason in zip(chunk, threads.map(lambda url: _fetch(client, url, folder), chunk), strict=True):
                bar.update()
                if reason:
                    failures[url] = reason
    return failures


def _fetch(client: httpx.Client, url: str, folder: Path) -> str | None:
    copy = _copy(folder, url)
    copy.parent.mkdir(exist_ok=True)
    try:
        data = _body(client, url)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        return str(error) or type(error).__name__
    with tempfile.NamedTemporaryFile(dir=copy.parent, suffix=".part", delete=False) as part:
        part.write(data)
    os.replace(part.name, copy)  # noqa: PTH105
    return None


def _body(client: httpx.Client, url: str) -> bytes:
    deadline, request = time.monotonic() + limits.DOWNLOAD_SECONDS, client.build_request("GET", url)
    # Redirects are followed here, since the client would read their bodies with no limit.
    for _ in range(client.max_redirects):
        reply = client.send(request, stream=True)
        try:
            if reply.next_request is None:
                return _read(reply, deadline)
            request = reply.next_request
        finally:
            reply.close()
    raise ValueError("too many redirects")


def _read(reply: httpx.Response, deadline: float) -> bytes:
    if reply.status_code != httpx.codes.OK:
        raise ValueError(f"HTTP {reply.status_code}")
    data, promised = bytearray(), int(reply.headers.get("Content-Length", 0))
    for block in reply.iter_raw():
        data += block
        if max(len(data), promised) > limits.DOWNLOAD_BYTES:
            raise ValueError(f"over the limit of {limits.DOWNLOAD_BYTES:,} bytes")
        if time.monotonic() > deadline:
            raise ValueError(f"over the limit of {limits.DOWNLOAD_SECONDS} seconds")
    if not looks_like_image(bytes(data)):
        raise ValueError("not an image")
    return bytes(data)


def _report(failures: dict[str, str], folder: Path) -> None:
    if not failures:
        return
    listing = folder / f"failed-{xxh3_128_hexdigest(''.join(failures).encode())[:8]}.csv"
    with listing.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("url", "reason"), *failures.items()])
    shown = "".join(f"\n  {url!r}: {reason}" for url, reason in list(failures.items())[:_SHOWN_FAILURES])
    log.warning(
        "%d downloads failed; the same command tries them again. All are listed in %s.%s", len(failures), listing, shown
    )
