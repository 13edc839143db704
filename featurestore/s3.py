"""Reaching S3 through obstore, set up by the usual AWS environment variables."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from featurestore.errors import InputError, StorageError

if TYPE_CHECKING:
    from obstore.store import S3Store

SCHEME = "s3://"
RETRIES = 6
_URL = re.compile(r"s3://(?P<bucket>[A-Za-z0-9._-]+)(?:/(?P<key>.*))?", re.DOTALL)
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def locate(url: str) -> tuple["S3Store", str]:
    """A client for the URL's bucket, and the key within it."""
    if not (match := _URL.fullmatch(url)):
        # The URL is not repeated, since it may hold a password.
        raise InputError("An S3 address reads s3://bucket/path. Credentials go in the AWS_* environment variables.")
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    with explained(url):
        return _client(match["bucket"], variables, os.getpid()), match["key"] or ""


@functools.lru_cache(maxsize=16)
def _client(bucket: str, variables: frozenset[tuple[str, str]], process: int) -> "S3Store":
    """Cached for its open connections, which a forked process must not share."""
    try:
        from obstore.store import S3Store
    except ImportError:
        raise InputError("s3:// needs the s3 extra. Install it with `pip install 'fstore[s3]'`.") from None
    plain_http = any(name.startswith("AWS_ENDPOINT") and value.startswith("http://") for name, value in variables)
    return S3Store(
        bucket,
        client_options={"allow_http": True} if plain_http else None,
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
        raise StorageError(
            f"S3 failed for {url}: {_cause(error)}\n"
            "Check that the server is up, and AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY."
        ) from None


def _cause(error: Exception) -> str:
    # A server's reply can repeat the key id and the signed request, so only its code is kept.
    if code := re.search(r"<Code>(\w+)</Code>", str(error)):
        return f"the server answered {code[1]}."
    line = re.sub(r"(?<=://)[^/\s]*@", "", str(error).partition("\n")[0])
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        line = line.replace(secret, "***")
    return line[:300]
