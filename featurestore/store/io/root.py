"""The Zarr groups above the versions, and the format number at their root."""

import json

from featurestore.errors import DamagedError, InputError
from featurestore.store.io.storage import Storage

FORMAT = 2  # the newest that can be read. A store has format 1 until it holds something that needs more.
METADATA = "zarr.json"


def group_metadata(**attributes: object) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def check_format(storage: Storage) -> int:
    """Refuse what this release can't read, and return the store's format: 0 if it has no root yet."""
    if (data := storage.read(METADATA)) is None:
        return 0
    try:
        number = json.loads(data)["attributes"]["fstore_format"]
        newer = number > FORMAT
    except (LookupError, TypeError, ValueError, RecursionError):
        raise DamagedError(
            f"{storage.location}/{METADATA} is not the root of an fstore. Choose another --store, "
            "or delete that file if this is a store and the file is damaged."
        ) from None
    if newer:
        raise InputError(
            f"The store {storage.location} has format {number}, and this fstore reads up to {FORMAT}. Upgrade fstore."
        )
    return number


def make_root(storage: Storage) -> None:
    require_format(storage, 1)


def require_format(storage: Storage, number: int) -> None:
    """Raise the store's format to `number` if it is lower, so that older releases refuse what they would misread."""
    if check_format(storage) < number:
        storage.write(METADATA, group_metadata(fstore_format=number))


def parent_groups(path: str) -> list[str]:
    """The metadata files that let a Zarr reader walk from the root down to a version."""
    names = path.split("/")
    return ["/".join([*names[:depth], METADATA]) for depth in range(1, len(names))]
