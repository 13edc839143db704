"""The store's front door."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.store.catalog.history import Event, history
from featurestore.store.catalog.runs import Runs
from featurestore.store.catalog.settings import all_model_settings, model_settings, save_model_settings
from featurestore.store.catalog.tables import DatasetAdded, Tables
from featurestore.store.catalog.tags import Tag, list_tags, make_tag, read_tag
from featurestore.store.features import reading
from featurestore.store.features.current import FeatureInfo, find_feature, list_features
from featurestore.store.features.reuse import ReusableVectors
from featurestore.store.features.selection import Features, Ids, Selection
from featurestore.store.features.versions import Version, published, version_reservations
from featurestore.store.io.bucket import Bucket
from featurestore.store.io.documents import Document
from featurestore.store.io.folder import Folder
from featurestore.store.io.publishing import again_if_removed
from featurestore.store.io.root import check_format
from featurestore.store.io.storage import Storage
from featurestore.store.keys import FeatureName, Key, parse_feature, version_number
from featurestore.store.upkeep.deleting import Cleanup, Confirm, carry_out
from featurestore.store.upkeep.gc import plan_gc
from featurestore.store.upkeep.rm import Removal, tidy
from featurestore.store.upkeep.verify import Verification, Verifier
from featurestore.util import s3
from featurestore.util.names import split_name

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from featurestore.store.transfer.dumping import Dumped

File = str | os.PathLike[str]
Feature = str | FeatureName
Splits = str | Sequence[str] | None
Which = str | Dataset | None  # a dataset's name, the table itself, or the store's only one


class Store:
    """Datasets, features and runs in a folder or on S3. Each call sees what other processes have published."""

    def __init__(self, location: File = "store") -> None:
        self.storage = _backend_for(os.fspath(location))
        self.location = self.storage.location
        self.tables, self.runs = Tables(self.storage), Runs(self.storage)
        check_format(self.storage)

    def __repr__(self) -> str:
        return f"<Store {self.location}>"

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.location,)

    def add_dataset(self, name: str, sources: Any, **options: Any) -> DatasetAdded:
        """Keep a file, a table in memory, or those by split, as the dataset's next version if it has changed."""
        return self.tables.add(name, sources, **options)

    def save_dataset(self, dataset: Dataset, after: int | None = None) -> Dataset:
        """Keep a table unless it equals the newest. With `after`, refuse if that version is no longer the newest."""
        return self.tables.save(dataset, after)

    def dataset(self, name: str | None = None, ref: int | str | None = None) -> Dataset:
        """The newest table, or the one that a number, "v2" or a tag names."""
        name = self.tables.pick(name)
        number = None if ref is None else version_number(ref)
        if isinstance(ref, str) and number is None:
            number = read_tag(self.storage, name, ref).dataset_version
        return self.tables.get(name, number)

    def datasets(self) -> list[str]:
        return self.tables.names()

    @again_if_removed
    def read(self, feature: Feature, split: Splits = None, dataset: Which = None, ids: Ids | None = None) -> Features:
        """A feature's rows in table order, or those with the given ids in that order. With no split, all of them."""
        return self.resolve(feature, split, dataset, ids).read()

    def batches(
        self,
        feature: Feature,
        split: Splits = None,
        dataset: Which = None,
        ids: Ids | None = None,
        rows: int | None = None,
    ) -> Iterator[Features]:
        """What `read` gives, a batch at a time, for data larger than memory."""
        return self.resolve(feature, split, dataset, ids).batches(rows)

    @again_if_removed
    def resolve(
        self, feature: Feature, split: Splits = None, dataset: Which = None, ids: Ids | None = None
    ) -> Selection:
        """What `read` gives, with the vectors left in the store until they are asked for."""
        name = parse_feature(feature)
        table = dataset if isinstance(dataset, Dataset) else self.tables.pick(dataset)
        if split is None or isinstance(split, str):
            selection = reading.resolve(self.storage, self.tables, name, split, table)
        else:
            selection = reading.resolve_splits(self.storage, self.tables, name, split, table)
        return selection if ids is None else selection.with_ids(ids)

    @again_if_removed
    def features(self, dataset: Which = None) -> list[FeatureInfo]:
        """The stored features of one dataset, or of all."""
        tables = self.datasets() if dataset is None else [dataset]
        return [feature for table in tables for feature in list_features(self.storage, self._table(table))]

    @again_if_removed
    def latest(self, key: Key) -> Version | None:
        """A key's newest version, damaged or not."""
        return next(published(version_reservations(self.storage, key.path)), None)

    def import_vectors(
        self,
        feature: Feature,
        file: "File | ArrayLike",
        dataset: Which = None,
        split: Splits = None,
        *,
        ids: File | Ids | None = None,
        table_order: bool = False,
        skip_unknown: bool = False,
        replace: bool = False,
    ) -> list[Version]:
        """Keep vectors made elsewhere: .npz or Parquet with ids and vectors, or .npy with `ids` or `table_order`.

        An array stands for a .npy file, and a sequence for a file of ids.
        Rows that the file doesn't name keep their vectors, unless `replace` is set.
        """
        from featurestore.store.transfer.importing import import_vectors

        return import_vectors(
            self.storage,
            self._table(dataset),
            parse_feature(feature),
            file,
            splits=[split] if isinstance(split, str) else split or (),
            ids=ids,
            table_order=table_order,
            skip_unknown=skip_unknown,
            replace=replace,
        )

    def dump(
        self, feature: Feature, out: File, split: Splits = None, dataset: Which = None, *, ids: File | None = None
    ) -> "Dumped":
        """Write a feature as .npz, .parquet or .npy. The ids of a .npy go to the file `ids`, or to NAME.ids.txt."""
        from featurestore.store.transfer.dumping import dump

        return dump(self.resolve(feature, split, dataset), Path(out), Path(ids) if ids else None)

    @again_if_removed
    def tag(self, name: str, dataset: Which = None) -> Tag:
        """Pin the dataset and its current features, so that FEATURE@name reads them for ever."""
        return make_tag(self.storage, self._table(dataset), name.removeprefix("@"))

    def tags(self, dataset: str | None = None) -> list[Tag]:
        """The tags of one dataset, or of all."""
        names = [self.tables.pick(dataset)] if dataset else self.datasets()
        return [tag for name in names for tag in list_tags(self.storage, name)]

    def show(self, feature: Feature, split: str | None = None, dataset: str | None = None) -> list[Version]:
        """The version behind a feature on each split, even where a read would refuse it."""
        return reading.versions_behind(self.storage, self.dataset(dataset), parse_feature(feature), split)

    @again_if_removed
    def log(self, feature: Feature | None = None, split: str | None = None, dataset: str | None = None) -> list[Event]:
        """Each version of a dataset and its features, or of one feature, with what changed and why."""
        name = self.tables.pick(dataset)
        folder = self._folder(name, feature) if feature else None
        return history(self.storage, self.tables, name, folder, split and split_name(split))

    def verify(self, *features: Feature, dataset: str | None = None) -> Verification:
        """Check every digest, and record the damage so that the next `materialize` recomputes just that."""
        name = self.tables.pick(dataset) if dataset or features or not self.datasets() else None
        folders = [self._folder(str(name), feature) for feature in features]
        return Verifier(self.storage, self.tables).verify(name, folders)

    def rm(
        self,
        *targets: str,
        split: str | None = None,
        dataset: str | None = None,
        runs: bool = False,
        dry_run: bool = False,
        confirm: Confirm | None = None,
    ) -> Cleanup:
        """Delete features, versions (FEATURE@v2), models, datasets, @tags and runs.

        What a tag needs is refused. So is what a run needs, unless `runs` deletes those runs too.
        """

        def plan() -> Cleanup:
            return Removal(self.storage, self.tables, dataset, split).plan(targets, runs)

        cleanup = carry_out(self.storage, plan, dry_run=dry_run, confirm=confirm)
        tidy(self.storage, cleanup)
        return cleanup

    def gc(
        self,
        dataset: str | None = None,
        *,
        keep_last: int | None = None,
        parts: bool = False,
        dry_run: bool = False,
        confirm: Confirm | None = None,
    ) -> Cleanup:
        """Free old versions that no tag or run names, and what stopped writers left.

        `keep_last` keeps that many versions of each key, and frees older ones even if runs name them.
        `parts` also frees unpublished work.
        """

        @again_if_removed
        def plan() -> Cleanup:
            return plan_gc(self.storage, self.tables, dataset and self.tables.pick(dataset), keep_last, parts)

        return carry_out(self.storage, plan, dry_run=dry_run, confirm=confirm, runs_count=keep_last is None)

    def model_settings(self, dataset: str, model: str) -> Document | None:
        return model_settings(self.storage, dataset, model)

    def all_model_settings(self) -> list[Document]:
        """The settings that each model was last run with on each dataset, newest first."""
        return all_model_settings(self.storage)

    def save_model_settings(self, dataset: str, model: str, settings: Document) -> None:
        save_model_settings(self.storage, dataset, model, settings)

    def reusable(self, fingerprint: str, fresh: bool = False) -> ReusableVectors:
        return ReusableVectors(self.storage, fingerprint, fresh)

    def _folder(self, dataset: str, feature: Feature) -> str:
        name = parse_feature(feature)
        if not version_reservations(self.storage, folder := f"{dataset}/{name.model}/{name.input}"):
            find_feature(self.storage, self.dataset(dataset), name)  # raises, naming the nearest
        return folder

    def _table(self, dataset: Which) -> Dataset:
        return dataset if isinstance(dataset, Dataset) else self.dataset(dataset)


def open(location: File | Store = "store") -> Store:
    """The store in a folder or at s3://bucket/prefix. Nothing is created before the first write."""
    return location if isinstance(location, Store) else Store(location)


def _backend_for(location: str) -> Storage:
    if location.startswith(s3.SCHEME):
        return Bucket(location)
    if "://" in location or location.startswith("s3:") or not location:
        raise InputError("A store is a folder or s3://bucket/prefix. Check --store and FSTORE_STORE.")
    if Path(location).is_file():
        raise InputError(f"{location} is a file, and a store is a folder. Choose another --store.")
    return Folder(location)
