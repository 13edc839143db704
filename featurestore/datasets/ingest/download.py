"""Fetch images from http(s) URLs into the table. The user's cache holds them too, so that a rerun resumes."""

import csv
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2 as httpx
import pyarrow as pa
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from featurestore.datasets import limits
from featurestore.datasets.cells import is_url
from featurestore.datasets.dataset import Dataset
from featurestore.datasets.images.decoding import looks_like_image
from featurestore.datasets.ingest.spool import spool
from featurestore.datasets.readers.source import BATCH_BYTES
from featurestore.datasets.roles import Roles
from featurestore.datasets.table import Table, factorize
from featurestore.errors import DamagedError, warn
from featurestore.util.cache import cache_folder
from featurestore.util.files import atomic_write
from featurestore.util.progress import progress_bar

_THREADS = 16
_CHUNK = 4096
_SILENCE_SECONDS = 15
_SHOWN_FAILURES = 5


def with_downloads(table: Table, roles: Roles, download: bool, previous: Dataset | None) -> Table:
    """The table with each URL's image beside it, from the cache or the last version. Only `download` fetches any."""
    wanted = (table.column(f"path:{column}").filter(table.digests(column) == b"") for column in roles.image)
    urls = list(dict.fromkeys(path for paths in wanted for path in factorize(paths)[0] if path and is_url(path)))
    if not urls:
        return table
    folder = cache_folder("downloads").absolute()
    if previous:
        with suppress(DamagedError):
            _restore({url for url in urls if not _copy(folder, url).exists()}, previous, folder)
    if download:
        _report(_fetch_all([url for url in urls if not _copy(folder, url).exists()], folder), folder)
    copies = {url: _copy(folder, url) for url in urls}
    sizes = {url: copy.stat().st_size for url, copy in copies.items() if copy.exists()}
    if not sizes:
        return table
    batches = (piece for batch in table.batches(roles.stored_columns()) for piece in _by_size(batch, roles, sizes))
    return spool((_embedded(batch, roles, sizes, folder) for batch in batches), roles)


def _restore(urls: set[str], previous: Dataset, folder: Path) -> None:
    """Put the last version's images of some URLs back into the cache."""
    if not urls:
        return
    for column in previous.image_columns:
        for batch in previous.table.batches([f"path:{column}", f"bytes:{column}"]):
            for url, data in zip(*batch.to_pydict().values(), strict=True):
                if data and url in urls:
                    _save(_copy(folder, url), data)


def _by_size(batch: pa.Table, roles: Roles, sizes: Mapping[str, int]) -> Iterator[pa.Table]:
    """A batch in slices whose images fit in memory together."""
    rows = zip(*(batch[f"path:{column}"].to_pylist() for column in roles.image), strict=True)
    start = 0
    total = 0
    for end, paths in enumerate(rows, 1):
        total += sum(sizes.get(path, 0) for path in paths)
        if total > BATCH_BYTES or end == len(batch):
            yield batch.slice(start, end - start)
            start = end
            total = 0


def _embedded(batch: pa.Table, roles: Roles, copied: Container[str], folder: Path) -> pa.Table:
    """A batch with the bytes and digests of the images whose URLs are in `copied`."""
    columns = dict(zip(batch.column_names, batch.columns, strict=True))
    for column in roles.image:
        images = batch[f"bytes:{column}"].to_pylist()
        found = batch[f"digest:{column}"].to_pylist()
        for row, path in enumerate(batch[f"path:{column}"].to_pylist()):
            if path in copied and images[row] is None:
                images[row] = _copy(folder, path).read_bytes()
                found[row] = xxh3_128_digest(images[row])
        columns |= {f"bytes:{column}": images, f"digest:{column}": found}
    return pa.table(columns, batch.schema)


def _save(copy: Path, data: bytes) -> None:
    with atomic_write(copy) as file:
        file.write(data)


def _copy(folder: Path, url: str) -> Path:
    name = xxh3_128_hexdigest(url.encode())
    return folder / name[:2] / name


def _fetch_all(urls: Sequence[str], folder: Path) -> dict[str, str]:
    """Download URLs into the cache, and return the reason for each that failed."""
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
    try:
        data = _body(client, url)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        return str(error) or type(error).__name__
    _save(_copy(folder, url), data)
    return None


def _body(client: httpx.Client, url: str) -> bytes:
    deadline = time.monotonic() + limits.DOWNLOAD_SECONDS
    request = client.build_request("GET", url)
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
    data = bytearray()
    promised = int(reply.headers.get("Content-Length", 0))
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
    warn(f"{len(failures):,} downloads failed; the same command tries them again. All are listed in {listing}.{shown}")
