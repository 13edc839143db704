"""What tags and runs share: each pins a table and some versions against `rm` and `gc`."""

from collections.abc import Iterable

from featurestore.store.io.publishing import RemovedError, Reservation
from featurestore.store.io.storage import Storage
from featurestore.store.tables.versions import table_path


def reservation_at(storage: Storage, path: str) -> Reservation:
    """The reservation of a version that is known to have been published."""
    line, _, name = path.rpartition("/v")
    return Reservation(storage, line, int(name)).as_published()


def pinned_paths(record: dict) -> list[str]:
    return [table_path(record["dataset"], record["dataset_version"]), *map(str, record["versions"])]


def first_removed(storage: Storage, paths: Iterable[str]) -> RemovedError | None:
    """The error for the first of some versions that has been removed, if any has.

    Call it after writing a pin. Removal marks first and then reads the pins, so one of the two notices the other.
    """
    try:
        for path in paths:
            reservation_at(storage, path).check_present()
    except RemovedError as error:
        return error
    return None
