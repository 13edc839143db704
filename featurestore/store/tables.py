"""Datasets in the store: each version is a manifest and one table file."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.names import check_name
from featurestore.errors import DamagedError, InputError, NotFoundError, StaleError, suggest
from featurestore.store.backend import Backend
from featurestore.store.claims import ATTEMPTS, Claim, FencedError, again_if_removed, list_claims, publish
from featurestore.store.documents import DamagedFileError, Document, file_digest, well_formed

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.datasets import Change

log = logging.getLogger(__name__)

TABLES = "_fstore/tables"
TABLE_FILE = "table.parquet"
MEND = "Add the dataset again with `fstore dataset add`; nothing will be recomputed."


@dataclass(frozen=True)
class DatasetAdded:
    dataset: Dataset
    change: "Change"
    new_version: bool


@dataclass(frozen=True)
class StoredTable:
    """Opens a table's file, once it has checked it."""

    claim: Claim
    digest: str

    @property
    def path(self) -> str:
        return f"{self.claim.path}/{TABLE_FILE}"

    def __call__(self) -> "pa.NativeFile":
        import pyarrow as pa

        # Arrow's own file reads by offset, so forked processes don't disturb each other as they would with Python's.
        with self.open() as file:
            return pa.OSFile(f"/dev/fd/{file.fileno()}")

    def open(self) -> BinaryIO:
        if file := self.claim.backend.open(self.path):
            if file_digest(file) == self.digest:
                return file
            file.close()
        self.claim.check_present()
        raise DamagedFileError(self.path, MEND)


class Tables:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._last: tuple[Document, Dataset] | None = None  # kept for the rows that it has loaded

    def claims(self, name: str | None = None) -> list[Claim]:
        """The published versions, newest first within each dataset."""
        claims = list_claims(self._backend, _line(name) if name else TABLES)
        return [claim for claim in claims if "published" in claim.marks or self._backend.read(claim.manifest_path)]

    def names(self) -> list[str]:
        return sorted({name_of(claim) for claim in self.claims()})

    def pick(self, name: str | None) -> str:
        """The dataset that a command means."""
        names = self.names()
        if not names:
            raise NotFoundError(
                f"The store {self._backend.location} holds no dataset. "
                "Add one with `fstore dataset add NAME FILE`, or choose another --store."
            )
        if name is None and len(names) > 1:
            raise InputError(f"The store holds several datasets. Name one with --dataset: {', '.join(names)}.")
        if name is not None and name not in names:
            raise NotFoundError(f"The store has no dataset {name!r}. {suggest(name, names)}")
        return name or names[0]

    @again_if_removed
    def get(self, name: str, number: int | None = None) -> Dataset:
        claims = self.claims(name)
        for claim in claims:
            if number in (None, claim.number):
                return self.load(claim)
        known = ", ".join(f"v{claim.number}" for claim in claims) or "none"
        raise NotFoundError(f"The store has no v{number} of the dataset {name!r}. It has: {known}.")

    def load(self, claim: Claim) -> Dataset:
        manifest = _manifest(claim)
        if (last := self._last) is None or last[0] != manifest:
            with well_formed(claim.manifest_path):
                table = StoredTable(claim, manifest["table"])
                dataset = Dataset.load(manifest["description"], table, name=name_of(claim), version=claim.number)
            last = self._last = manifest, dataset
        return last[1]

    def check(self, claim: Claim) -> None:
        with well_formed(claim.manifest_path):
            StoredTable(claim, _manifest(claim)["table"]).open().close()

    def add(self, name: str, sources: Any, **options: Any) -> DatasetAdded:
        from featurestore.datasets import compare, read_dataset

        def attempt() -> DatasetAdded:
            claims = self.claims(name)
            newest = claims[0].number if claims else 0
            if options.get("append") and claims:
                self.check(claims[0])
            previous = next((self.load(claim) for claim in claims if self._is_sound(claim)), None)
            dataset = read_dataset(name, sources, previous=previous, **options)
            change, saved = compare(previous, dataset), self.save(dataset, after=newest)
            return DatasetAdded(saved, change, saved.version != newest)

        return _retry(attempt, StaleError)

    def save(self, dataset: Dataset, after: int | None = None) -> Dataset:
        """Publish the next version, unless it equals the newest. With `after`, no other may have come since that."""

        def attempt() -> Dataset:
            claims = self.claims(dataset.name)
            if claims and self._holds(claims[0], dataset):
                return self.load(claims[0])
            if after is not None and claims and claims[0].number != after:
                raise StaleError(f"Another process has just changed the dataset {dataset.name!r}. Run this again.")
            return self.load(publish(self._backend, _line(dataset.name), lambda claim: _write(claim, dataset, after)))

        return _retry(attempt, FencedError)

    def _holds(self, claim: Claim, dataset: Dataset) -> bool:
        try:
            return self.load(claim).digest == dataset.digest and self._is_sound(claim)
        except DamagedError:
            return False

    def _is_sound(self, claim: Claim) -> bool:
        try:
            self.check(claim)
        except DamagedError:
            log.warning("%s is damaged, so it is passed over.", claim.path)
            return False
        return True


def name_of(claim: Claim) -> str:
    return claim.line.rpartition("/")[2]


def table_path(name: str, number: int) -> str:
    return f"{_line(name)}/v{number}"


def _line(name: str) -> str:
    return f"{TABLES}/{check_name('dataset', name)}"


def _manifest(claim: Claim) -> Document:
    try:
        return claim.manifest() or {}
    except DamagedError:
        raise DamagedFileError(claim.manifest_path, MEND) from None


def _write(claim: Claim, dataset: Dataset, after: int | None) -> Document:
    with claim.backend.scratch() as file:
        dataset.write(file)
        manifest = {"table": file_digest(file), "description": dataset.describe()}
        claim.backend.write(f"{claim.path}/{TABLE_FILE}", file)
    # Of two writers that started from one version, only one may publish: the other's rows would be lost.
    if after is not None:
        rivals = [rival for rival in list_claims(claim.backend, claim.line) if after < rival.number < claim.number]
        if not all(rival.fence() for rival in rivals):
            raise FencedError(f"Another process has just changed the dataset {dataset.name!r}. Run this again.")
    return manifest


def _retry(attempt: Callable[[], Any], lost_race: type[Exception]) -> Any:
    for turn in range(ATTEMPTS):
        try:
            return attempt()
        except lost_race:
            time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**turn))
    return attempt()
