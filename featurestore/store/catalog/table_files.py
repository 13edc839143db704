"""The files of a table's version. Whichever one is damaged, the others still give its roles and its rows' splits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError
from featurestore.store.io.documents import DamagedFileError, Document, file_digest, read_document, seal, well_formed
from featurestore.store.io.publishing import Claim

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.datasets.splits.placements import Placements

SPARE = "spare.json"
MEND = "Add the dataset again with `fstore dataset add`; nothing will be recomputed."


@dataclass(frozen=True)
class StoredTable:
    """Opens a Parquet file, once it has checked it."""

    claim: Claim
    name: str
    digest: str

    def __call__(self) -> "pa.NativeFile":
        import pyarrow as pa

        # Arrow's own file reads by offset, so forked processes don't disturb each other as they would with Python's.
        with self.open() as file:
            return pa.OSFile(f"/dev/fd/{file.fileno()}")

    def open(self) -> BinaryIO:
        path = f"{self.claim.path}/{self.name}.parquet"
        if file := self.claim.storage.open(path):
            if file_digest(file) == self.digest:
                return file
            file.close()
        self.claim.check_present()
        raise DamagedFileError(path, MEND)


@dataclass
class Past:
    """What a dataset's versions hand on to the next."""

    previous: Dataset | None = None  # its rows may be damaged
    placements: "Placements | None" = None
    lost: str | None = None  # a version that knew splits which no other does


def name_of(claim: Claim) -> str:
    return claim.line.rpartition("/")[2]


def read_manifest(claim: Claim) -> Document:
    try:
        return claim.manifest() or {}
    except DamagedError:
        raise DamagedFileError(claim.manifest_path, MEND) from None


def open_dataset(claim: Claim, manifest: Document) -> Dataset:
    with well_formed(claim.manifest_path):
        table = _stored(claim, manifest, "table")
        return Dataset.load(manifest["description"], table, name=name_of(claim), version=claim.number)


def check_files(claim: Claim) -> None:
    manifest = read_manifest(claim)
    for name in ("table", "splits"):
        _stored(claim, manifest, name).open().close()
    _read_spare(claim)


def write_files(claim: Claim, dataset: Dataset, earlier: "Placements | None") -> Document:
    """Write all but the manifest, and return that."""
    from featurestore.datasets.splits.placements import Placements

    manifest = {
        "table": _write(claim, "table", dataset.write),
        "splits": _write(claim, "splits", Placements.of(dataset.table, dataset.roles).before(earlier).write),
        "description": dataset.describe(),
    }
    path = f"{claim.path}/{SPARE}"
    claim.storage.write(path, seal(path, manifest))
    return manifest


def recall(claims: Sequence[Claim]) -> Past:
    """Go back from the newest version until one has a sound record of splits."""
    from featurestore.datasets.splits.placements import Placements

    past, numbers = Past(), {0, *(claim.number for claim in claims)}
    for claim in claims:
        found, whole = None, False
        with suppress(DamagedError):
            manifest = _manifest_or_spare(claim)
            dataset = open_dataset(claim, manifest)
            past.previous = past.previous or dataset
            try:
                found, whole = Placements.read(_stored(claim, manifest, "splits")()), True
            except DamagedError:
                found = Placements.of(dataset.table, dataset.roles)
        if found:
            past.placements = past.placements.before(found) if past.placements else found
        if whole:
            break
        if not found or claim.number - 1 not in numbers:
            past.lost = past.lost or claim.path
    return past


def _stored(claim: Claim, manifest: Document, name: str) -> StoredTable:
    with well_formed(claim.manifest_path):
        return StoredTable(claim, name, manifest[name])


def _write(claim: Claim, name: str, write: Callable[[BinaryIO], None]) -> str:
    with claim.storage.scratch() as file:
        write(file)
        digest = file_digest(file)
        claim.storage.write(f"{claim.path}/{name}.parquet", file)
    return digest


def _read_spare(claim: Claim) -> Document:
    path = f"{claim.path}/{SPARE}"
    with suppress(DamagedError):
        if spare := read_document(claim.storage, path):
            return spare
    claim.check_present()
    raise DamagedFileError(path, MEND)


def _manifest_or_spare(claim: Claim) -> Document:
    try:
        return read_manifest(claim)
    except DamagedError:
        return _read_spare(claim)
