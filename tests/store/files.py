"""Looking at a store's files, and making its writes fail."""

import itertools
from contextlib import contextmanager

import pytest

from featurestore.errors import StorageError


def snapshot(store, folders=("news", "_fstore")):
    paths = [entry.path for folder in folders for entry in store.storage.walk(folder)]
    return dict(zip(paths, store.storage.map_small(store.storage.read, paths), strict=True))


def restore(store, files):
    store.storage.each(lambda file: store.storage.write(*file), files.items())
    return store


def flip(store, path):
    data = bytearray(store.storage.read(path))
    data[len(data) // 2] ^= 1
    store.storage.write(path, bytes(data))


class InjectedError(Exception):
    pass


@contextmanager
def failing(store, at, kind):
    """Make the write with this number fail. Yields the list of faults that were raised.

    An "exception" strikes once, just after the write. A "full" disk refuses that write and all later ones.
    After a "crash" nothing can be deleted either, as when the process has died.
    """
    numbers = itertools.count()
    faults = []

    def guarded(original, is_write):
        def call(storage, *arguments, **options):
            due = is_write and next(numbers) == at
            if (due or faults) and (kind == "crash" or (kind == "full" and is_write)):
                faults.append(StorageError("No space left on device"))
                raise faults[-1]
            result = original(storage, *arguments, **options)
            if due:
                faults.append(InjectedError())
                raise faults[-1]
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "create", "touch", "delete"):
            patch.setattr(type(store.storage), name, guarded(getattr(type(store.storage), name), name != "delete"))
        yield faults
