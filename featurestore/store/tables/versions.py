"""Datasets in the store: each version is a manifest and its files."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError, InputError, NotFoundError, StaleError, suggest, warn
from featurestore.store.io.documents import Document
from featurestore.store.io.publishing import (
    ATTEMPTS,
    FencedError,
    Reservation,
    again_if_removed,
    list_reservations,
    publish,
)
from featurestore.store.io.root import require_format
from featurestore.store.io.storage import Storage
from featurestore.store.tables.files import (
    check_files,
    name_of,
    open_dataset,
    read_manifest,
    recall,
    write_files,
)
from featurestore.util.names import check_name

if TYPE_CHECKING:
    from featurestore.datasets import Change


TABLES = "_fstore/tables"


@dataclass(frozen=True)
class DatasetAdded:
    """The result of `Store.add_dataset`.

    Attributes:
        dataset: The dataset's newest version.
        change: How many rows were `added`, `changed` and `removed` since the version before.
        new_version: False if the table equals the one that the store had.
    """

    dataset: Dataset
    change: "Change"
    new_version: bool


class Tables:
    """Lists, opens and publishes the versions of a store's datasets."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._last: tuple[Document, Dataset] | None = None  # kept for the rows that it has loaded

    def reservations(self, name: str | None = None) -> list[Reservation]:
        """The published versions, newest first within each dataset."""
        reservations = list_reservations(self._storage, _line(name) if name else TABLES)
        return [
            reservation
            for reservation in reservations
            if "published" in reservation.marks or self._storage.read(reservation.manifest_path)
        ]

    def names(self) -> list[str]:
        return sorted({name_of(reservation) for reservation in self.reservations()})

    def pick(self, name: str | None) -> str:
        """The dataset that a command means."""
        names = self.names()
        if not names:
            raise NotFoundError(
                f"The store {self._storage.location} holds no dataset. "
                "Add one with `fstore dataset add NAME FILE`, or choose another --store."
            )
        if name is None and len(names) > 1:
            raise InputError(f"The store holds several datasets. Name one with --dataset: {', '.join(names)}.")
        if name is not None and name not in names:
            raise NotFoundError(f"The store has no dataset {name!r}. {suggest(name, names)}")
        return name or names[0]

    @again_if_removed
    def get(self, name: str, number: int | None = None) -> Dataset:
        reservations = self.reservations(name)
        for reservation in reservations:
            if number in (None, reservation.number):
                return self.load(reservation)
        known = ", ".join(f"v{reservation.number}" for reservation in reservations) or "none"
        raise NotFoundError(f"The store has no v{number} of the dataset {name!r}. It has: {known}.")

    def load(self, reservation: Reservation) -> Dataset:
        manifest = read_manifest(reservation)
        last = self._last  # read once, since another thread may replace it
        if last is None or last[0] != manifest:
            last = (manifest, open_dataset(reservation, manifest))
            self._last = last
        return last[1]

    def check(self, reservation: Reservation) -> None:
        check_files(reservation)

    def add(self, name: str, sources: Any, *, append: bool, **options: Any) -> DatasetAdded:
        """Read a table with `read_dataset`'s options and publish it. It starts over if another writer comes first."""
        from featurestore.datasets import read_dataset

        def attempt() -> DatasetAdded:
            reservations = self.reservations(name)
            newest = reservations[0].number if reservations else 0
            if append and reservations:
                self.check(reservations[0])
            past = recall(reservations)
            dataset = read_dataset(
                name,
                sources,
                previous=past.previous,
                placements=past.placements,
                damaged=past.damaged,
                append=append,
                **options,
            )
            change = _change(past.previous, dataset)
            saved = self.save(dataset, after=newest)
            return DatasetAdded(saved, change, saved.version != newest)

        added: DatasetAdded = _retry(again_if_removed(attempt), StaleError)
        splits = added.dataset.splits
        if "train" not in splits:
            warn(f"{name} has no train split, only {', '.join(splits)}. Classifiers are fitted on train.")
        return added

    def save(self, dataset: Dataset, after: int | None = None) -> Dataset:
        """Publish the next version, unless it equals the newest. With `after`, no other may have come since that."""
        if dataset.is_retargeted:
            raise InputError("A dataset from `with_target` can't be saved. Add the table again, with another --label.")

        def attempt() -> Dataset:
            reservations = self.reservations(dataset.name)
            if reservations and self._holds(reservations[0], dataset):
                return self.load(reservations[0])
            if after is not None and reservations and reservations[0].number != after:
                raise StaleError(f"Another process has just changed the dataset {dataset.name!r}. Run this again.")
            past = recall(reservations)
            if past.damaged:
                warn(f"{past.damaged} is damaged, so the splits of rows that have left the table are forgotten.")
            if dataset.task != "classes":
                # A reader of format 1 would take the numbers or sets for classes.
                require_format(self._storage, 2)
            write = partial(write_files, dataset=dataset, earlier=past.placements)
            return self.load(publish(self._storage, _line(dataset.name), write, after))

        return _retry(again_if_removed(attempt), FencedError)

    def _holds(self, reservation: Reservation, dataset: Dataset) -> bool:
        try:
            if self.load(reservation).digest != dataset.digest:
                return False
            self.check(reservation)
        except DamagedError:
            warn(f"{reservation.path} is damaged, so a new version takes its place.")
            return False
        return True


def table_path(name: str, number: int) -> str:
    return f"{_line(name)}/v{number}"


def _line(name: str) -> str:
    return f"{TABLES}/{check_name('dataset', name)}"


def _change(previous: Dataset | None, dataset: Dataset) -> "Change":
    from featurestore.datasets import compare

    try:
        return compare(previous, dataset)
    except DamagedError:
        warn("The last version's rows are damaged, so all rows count as added.")
        return compare(None, dataset)


def _retry(attempt: Callable[[], Any], lost_race: type[Exception]) -> Any:
    for turn in range(ATTEMPTS):
        try:
            return attempt()
        except lost_race:
            time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**turn))
    return attempt()
