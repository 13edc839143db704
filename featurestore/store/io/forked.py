"""Reading S3 through Arrow in a forked process, such as a DataLoader's worker, where obstore would hang."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from featurestore.store.io.storage import Entry
from featurestore.util import s3

if TYPE_CHECKING:
    from pyarrow.fs import S3FileSystem


def read(bucket: str, key: str) -> bytes:
    with _files(bucket) as files, files.open_input_file(f"{bucket}/{key}") as file:
        return file.read()


def walk(bucket: str, folder: str) -> list[Entry]:
    from pyarrow.fs import FileSelector

    with _files(bucket) as files:
        found = files.get_file_info(FileSelector(f"{bucket}/{folder}", allow_not_found=True, recursive=True))
    return [Entry(info.path.partition("/")[2], info.size, info.mtime_ns / 1e9) for info in found if info.is_file]


@contextmanager
def _files(bucket: str) -> Iterator["S3FileSystem"]:
    try:
        yield _connect(os.getpid())
    except FileNotFoundError:
        raise
    except OSError as error:
        raise s3.failure(s3.SCHEME + bucket, error) from None


@functools.cache
def _connect(process: int) -> Any:
    from pyarrow.fs import S3FileSystem

    def variable(*names: str) -> str | None:
        return next(filter(None, map(os.environ.get, names)), None)

    return S3FileSystem(
        region=variable("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1",
        endpoint_override=variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        anonymous=(variable("AWS_SKIP_SIGNATURE") or "").lower() in ("1", "true"),
    )
