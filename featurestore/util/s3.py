"""Reaching S3 through obstore, set up by the usual AWS environment variables."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from featurestore.errors import InputError, StorageError, reason_of

if TYPE_CHECKING:
    from obstore.store import S3Store

SCHEME = "s3://"
RETRIES = 10
LONGEST_SILENCE = timedelta(seconds=30)
LONGEST_UPLOAD = timedelta(minutes=10)  # of one request; larger files go in parts
LONGEST_DOWNLOAD = timedelta(days=7)  # the client's limit on a whole request can't be turned off
_URL = re.compile(r"s3://(?P<bucket>[A-Za-z0-9._-]+)(?:/(?P<key>.*))?", re.DOTALL)
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def split_url(url: str) -> tuple[str, str]:
    """The bucket's name and the key."""
    if not (match := _URL.fullmatch(url)):
        # The URL is not repeated, since it may hold a password.
        raise InputError("An S3 address reads s3://bucket/path. Credentials go in the AWS_* environment variables.")
    return match["bucket"], match["key"] or ""


def client_for(url: str, keep_alive: bool = True, upload: bool = False) -> tuple["S3Store", str]:
    """A client for the URL's bucket, and the key within it."""
    bucket, key = split_url(url)
    if is_forked():
        raise StorageError("A forked process can only read a store on S3. Start it with multiprocessing's 'spawn'.")
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    with explained(url):
        return _client(bucket, variables, keep_alive, upload), key


def is_forked() -> bool:
    """Whether this is a fork of a process that used S3. obstore's threads don't survive, so a call would hang both."""
    return _first_user() != os.getpid()


@functools.cache
def _first_user() -> int:
    return os.getpid()


@functools.lru_cache(maxsize=16)
def _client(bucket: str, variables: frozenset[tuple[str, str]], keep_alive: bool, upload: bool) -> "S3Store":
    """Make a client. It is cached for its open connections."""
    try:
        from obstore.store import S3Store
    except ImportError:
        raise InputError("s3:// needs the s3 extra. In fstore's checkout, run `pip install '.[s3]'`.") from None
    # A server is silent while it receives, so only a download can be judged by its silences.
    options: Any = {"timeout": LONGEST_UPLOAD}
    if not upload:
        options = {"timeout": LONGEST_DOWNLOAD, "read_timeout": LONGEST_SILENCE}
    if not keep_alive:
        options["pool_max_idle_per_host"] = "0"
    if any(name.startswith("AWS_ENDPOINT") and value.startswith("http://") for name, value in variables):
        options["allow_http"] = True
    return S3Store(
        bucket,
        disable_bulk_delete=True,  # a bulk delete is a POST, which obstore doesn't retry on a dropped connection
        client_options=options,
        retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(minutes=2)},
    )


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turn obstore's errors into one line without credentials. A missing key stays a FileNotFoundError."""
    try:
        yield
    except Exception as error:
        if "NoSuchBucket" in str(error):
            raise StorageError(f"The bucket of {url} doesn't exist. Create it, or check its name.") from None
        if not type(error).__module__.startswith(("obstore", "pyo3_object_store")):
            raise
        raise failure(url, error) from None


def failure(url: str, error: Exception) -> StorageError:
    return StorageError(
        f"S3 failed for {url}: {_cause(error)}\n"
        "Check that the server is up, and AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    )


def _cause(error: Exception) -> str:
    # A server's reply can repeat the key id and the signed request, so only its code is kept.
    if code := re.search(r"<Code>(\w+)</Code>", str(error)):
        return f"the server answered {code[1]}."
    line = re.sub(r"(?<=://)[^/\s]*@", "", reason_of(error))
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        line = line.replace(secret, "***")
    return f"{line}."
