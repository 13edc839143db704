"""Datasets in the store: each version is a manifest and its files."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from featurestore.datasets.dataset import Dataset
from featurestore.errors import DamagedError, InputError, NotFoundError, StaleError, suggest, warn
from featurestore.store.catalog.table_files import (
    check_files,
    name_of,
    open_dataset,
    read_manifest,
    recall,
    write_files,
)
from featurestore.store.io.documents import Document
from featurestore.store.io.publishing import ATTEMPTS, Claim, FencedError, again_if_removed, list_claims, publish
from featurestore.store.io.storage import Storage
from featurestore.util.names import check_name

if TYPE_CHECKING:
    from featurestore.datasets import Change


TABLES = "_fstore/tables"


@dataclass(frozen=True)
class DatasetAdded:
    dataset: Dataset
    change: "Change"
    new_version: bool


class Tables:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._last: tuple[Document, Dataset] | None = None  # kept for the rows that it has loaded

    def claims(self, name: str | None = None) -> list[Claim]:
        """The published versions, newest first within each dataset."""
        claims = list_claims(self._storage, _line(name) if name else TABLES)
        return [claim for claim in claims if "published" in claim.marks or self._storage.read(claim.manifest_path)]

    def names(self) -> list[str]:
        return sorted({name_of(claim) for claim in self.claims()})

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
        claims = self.claims(name)
        for claim in claims:
            if number in (None, claim.number):
                return self.load(claim)
        known = ", ".join(f"v{claim.number}" for claim in claims) or "none"
        raise NotFoundError(f"The store has no v{number} of the dataset {name!r}. It has: {known}.")

    def load(self, claim: Claim) -> Dataset:
        manifest = read_manifest(claim)
        if (last := self._last) is None or last[0] != manifest:
            last = self._last = manifest, open_dataset(claim, manifest)
        return last[1]

    def check(self, claim: Claim) -> None:
        check_files(claim)

    def add(self, name: str, sources: Any, **options: Any) -> DatasetAdded:
        from featurestore.datasets import read_dataset

        def attempt() -> DatasetAdded:
            claims = self.claims(name)
            newest = claims[0].number if claims else 0
            if options.get("append") and claims:
                self.check(claims[0])
            past = recall(claims)
            dataset = read_dataset(name, sources, **vars(past), **options)
            change, saved = _change(past.previous, dataset), self.save(dataset, after=newest)
            return DatasetAdded(saved, change, saved.version != newest)

        added: DatasetAdded = _retry(again_if_removed(attempt), StaleError)
        if "train" not in (splits := added.dataset.splits):
            warn(f"{name} has no train split, only {', '.join(splits)}. Classifiers are fitted on train.")
        return added

    def save(self, dataset: Dataset, after: int | None = None) -> Dataset:
        """Publish the next version, unless it equals the newest. With `after`, no other may have come since that."""

        def attempt() -> Dataset:
            claims = self.claims(dataset.name)
            if claims and self._holds(claims[0], dataset):
                return self.load(claims[0])
            if after is not None and claims and claims[0].number != after:
                raise StaleError(f"Another process has just changed the dataset {dataset.name!r}. Run this again.")
            if (past := recall(claims)).lost:
                warn(f"{past.lost} is damaged, so the splits of rows that have left the table are forgotten.")
            write = partial(write_files, dataset=dataset, earlier=past.placements)
            return self.load(publish(self._storage, _line(dataset.name), write, after))

        return _retry(again_if_removed(attempt), FencedError)

    def _holds(self, claim: Claim, dataset: Dataset) -> bool:
        try:
            if self.load(claim).digest != dataset.digest:
                return False
            self.check(claim)
        except DamagedError:
            warn(f"{claim.path} is damaged, so a new version takes its place.")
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
