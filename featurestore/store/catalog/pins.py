"""What tags and runs share: each pins a table and some versions against `rm` and `gc`."""

from collections.abc import Iterable

from featurestore.store.catalog.tables import table_path
from featurestore.store.io.publishing import Claim, RemovedError
from featurestore.store.io.storage import Storage


def claim_at(storage: Storage, path: str) -> Claim:
    """The claim of a version that is known to have been published."""
    line, _, name = path.rpartition("/v")
    return Claim(storage, line, int(name)).as_published()


def pinned_paths(record: dict) -> list[str]:
    return [table_path(record["dataset"], record["dataset_version"]), *map(str, record["versions"])]


def first_removed(storage: Storage, paths: Iterable[str]) -> RemovedError | None:
    """Called after a pin is written. Removal marks first and then reads the pins, so one sees the other."""
    try:
        for path in paths:
            claim_at(storage, path).check_present()
    except RemovedError as error:
        return error
    return None
