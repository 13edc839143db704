"""The files of a table's version. Whichever one is damaged, the others still give its roles and its rows' splits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError
from featurestore.store.io.documents import DamagedFileError, Document, file_digest, read_document, seal, well_formed
from featurestore.store.io.publishing import Reservation

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.datasets.splits.placements import Placements

SPARE = "spare.json"
HOW_TO_REPAIR = "Add the dataset again with `fstore dataset add`; nothing will be recomputed."


@dataclass(frozen=True)
class StoredTable:
    """Opens a Parquet file, once it has checked it."""

    reservation: Reservation
    name: str
    digest: str

    def __call__(self) -> "pa.NativeFile":
        import pyarrow as pa

        # Arrow's own file reads by offset, so forked processes don't disturb each other as they would with Python's.
        with self.open() as file:
            return pa.OSFile(f"/dev/fd/{file.fileno()}")

    def open(self) -> BinaryIO:
        path = f"{self.reservation.path}/{self.name}.parquet"
        if file := self.reservation.storage.open(path):
            if file_digest(file) == self.digest:
                return file
            file.close()
        self.reservation.check_present()
        raise DamagedFileError(path, HOW_TO_REPAIR)


@dataclass
class Past:
    """What a dataset's versions hand on to the next."""

    previous: Dataset | None = None  # its rows may be damaged
    placements: "Placements | None" = None
    damaged: str | None = None  # a damaged version that knew splits which no other does


def name_of(reservation: Reservation) -> str:
    return reservation.line.rpartition("/")[2]


def read_manifest(reservation: Reservation) -> Document:
    try:
        return reservation.manifest() or {}
    except DamagedError:
        raise DamagedFileError(reservation.manifest_path, HOW_TO_REPAIR) from None


def open_dataset(reservation: Reservation, manifest: Document) -> Dataset:
    with well_formed(reservation.manifest_path):
        table = _stored(reservation, manifest, "table")
        return Dataset.load(manifest["description"], table, name=name_of(reservation), version=reservation.number)


def check_files(reservation: Reservation) -> None:
    manifest = read_manifest(reservation)
    for name in ("table", "splits"):
        _stored(reservation, manifest, name).open().close()
    _read_spare(reservation)


def write_files(reservation: Reservation, dataset: Dataset, earlier: "Placements | None") -> Document:
    """Write all but the manifest, and return that."""
    from featurestore.datasets.splits.placements import Placements

    manifest = {
        "table": _write(reservation, "table", dataset.write),
        "splits": _write(reservation, "splits", Placements.of(dataset.table, dataset.roles).before(earlier).write),
        "description": dataset.describe(),
    }
    path = f"{reservation.path}/{SPARE}"
    reservation.storage.write(path, seal(path, manifest))
    return manifest


def recall(reservations: Sequence[Reservation]) -> Past:
    """Go back from the newest version until one has an intact record of splits."""
    from featurestore.datasets.splits.placements import Placements

    past = Past()
    numbers = {0, *(reservation.number for reservation in reservations)}
    for reservation in reservations:
        found = None
        intact = False
        with suppress(DamagedError):
            manifest = _manifest_or_spare(reservation)
            dataset = open_dataset(reservation, manifest)
            past.previous = past.previous or dataset
            try:
                found = Placements.read(_stored(reservation, manifest, "splits")())
                intact = True
            except DamagedError:
                found = Placements.of(dataset.table, dataset.roles)
        if found:
            past.placements = past.placements.before(found) if past.placements else found
        if intact:
            break
        if not found or reservation.number - 1 not in numbers:
            past.damaged = past.damaged or reservation.path
    return past


def _stored(reservation: Reservation, manifest: Document, name: str) -> StoredTable:
    with well_formed(reservation.manifest_path):
        return StoredTable(reservation, name, manifest[name])


def _write(reservation: Reservation, name: str, write: Callable[[BinaryIO], None]) -> str:
    with reservation.storage.scratch() as file:
        write(file)
        digest = file_digest(file)
        reservation.storage.write(f"{reservation.path}/{name}.parquet", file)
    return digest


def _read_spare(reservation: Reservation) -> Document:
    path = f"{reservation.path}/{SPARE}"
    with suppress(DamagedError):
        if spare := read_document(reservation.storage, path):
            return spare
    reservation.check_present()
    raise DamagedFileError(path, HOW_TO_REPAIR)


def _manifest_or_spare(reservation: Reservation) -> Document:
    try:
        return read_manifest(reservation)
    except DamagedError:
        return _read_spare(reservation)
