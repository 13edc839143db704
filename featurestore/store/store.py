"""`Store`, the public interface to datasets, features and runs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError
from featurestore.store.catalog import resolving
from featurestore.store.catalog.history import Event, history
from featurestore.store.catalog.naming import hub_ids, with_stored_names
from featurestore.store.catalog.runs import Runs
from featurestore.store.catalog.settings import all_model_settings, model_settings, save_model_settings
from featurestore.store.catalog.tags import Tag, list_tags, make_tag, read_tag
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
from featurestore.store.tables.versions import DatasetAdded, Tables
from featurestore.store.upkeep.deleting import Cleanup, Confirm, carry_out
from featurestore.store.upkeep.gc import plan_gc
from featurestore.store.upkeep.rm import Removal, tidy
from featurestore.store.upkeep.verify import Verification, Verifier
from featurestore.util import s3
from featurestore.util.arguments import public
from featurestore.util.arrays.frames import Records
from featurestore.util.names import split_name

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from featurestore.datasets.readers import Sources
    from featurestore.store.transfer.dumping import Dumped

File = str | os.PathLike[str]
Feature = str | FeatureName
Splits = str | Sequence[str] | None
DatasetChoice = str | Dataset | None  # a dataset's name, the dataset itself, or the store's only one


class Store:
    """Datasets, features and runs in a folder or on S3. `featurestore.open` returns one.

    Each call finds what other processes have published. A store can be pickled, and read in forked workers.

    Attributes:
        location: The folder's absolute path, or the s3:// URL.
    """

    def __init__(self, location: File = "store") -> None:
        self.storage = _storage_for(os.fspath(location))
        self.location = self.storage.location
        self.tables = Tables(self.storage)
        self.runs = Runs(self.storage)
        check_format(self.storage)

    def __repr__(self) -> str:
        return f"<Store {self.location}>"

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.location,)

    @public
    def add_dataset(
        self,
        name: str,
        sources: "Sources",
        *,
        id: str | None = None,
        split: str | None = None,
        label: str | Sequence[str] | None = None,
        task: Literal["classes", "multilabel", "regression"] | None = None,
        label_case: Literal["keep", "merge"] | None = None,
        decimal: Literal["point", "comma"] | None = None,
        group: str | None = None,
        text: str | Sequence[str] = (),
        image: str | Sequence[str] = (),
        drop: str | Sequence[str] = (),
        append: bool = False,
        resplit: bool = False,
        sample: int | None = None,
        format: str | None = None,
        download: bool = False,
        image_folder: File | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        header_row: int | None = None,
        sheet: str | None = None,
        quotes: bool = True,
    ) -> DatasetAdded:
        """Copy a table into the store as a dataset's next version, unless it equals the newest.

        A column whose role isn't given keeps its role from the last version, or else is detected. `""` means no column.
        Columns with no role are kept, and are never inputs.

        Args:
            name: The dataset's name.
            sources: A path, several paths, a dataset's id on the Hugging Face hub, a table in memory (a DataFrame, a
                list of dicts, a dict of columns, a `datasets.Dataset`), or a mapping from split to those.
            id: The column of ids, unique within a split. With none, ids are made from each row's content.
            split: The column of splits. With none, rows are divided by label, near 70/15/15.
            label: The column to predict, or a 0/1 column for each label.
            task: Whether a row has one class, several labels or a number. By default, detected.
            label_case: Whether labels that differ only in case are kept apart or merged. By default, detected.
            decimal: The mark that starts the decimals in numbers. By default, detected.
            group: The column whose equal values must stay in one split.
            text: The text columns.
            image: The image columns.
            drop: Columns not to store.
            append: Add the rows to those that the dataset has.
            resplit: Divide the rows anew, whatever splits they had before.
            sample: Keep a stratified sample of this many rows.
            format: `"mocheg"`, `"factify2"`, an installed reader, or the kind of a misnamed file, such as `"csv"`.
            download: Fetch the images that are http(s) URLs.
            image_folder: Where the images are. By default, the table's folder.
            separator: Of a text file: a character, or comma, tab, semicolon or pipe. By default, detected.
            encoding: Of a text file. By default, UTF-8.
            header_row: The line of the header, from 1. By default, detected.
            sheet: The sheet to read, in a workbook that has several.
            quotes: False reads `"` as an ordinary character.

        Returns:
            The dataset, and how it changed.

        Example:
            ```python
            added = store.add_dataset("claims", "claims.csv", label="label")
            print(added.dataset, added.change)
            ```
        """
        return self.tables.add(
            name,
            sources,
            id=id,
            split=split,
            label=label,
            task=task,
            label_case=label_case,
            decimal=decimal,
            group=group,
            text=text,
            image=image,
            drop=drop,
            append=append,
            resplit=resplit,
            sample=sample,
            format=format,
            download=download,
            image_folder=image_folder,
            separator=separator,
            encoding=encoding,
            header_row=header_row,
            sheet=sheet,
            quotes=quotes,
        )

    @public
    def save_dataset(self, dataset: Dataset, after: int | None = None) -> Dataset:
        """Publish a `Dataset` as its next version, unless it equals the newest.

        Args:
            dataset: The dataset, such as one from `Dataset.with_inputs`.
            after: Raise `StaleError` if this version is no longer the newest.

        Returns:
            The stored dataset, with its version number.

        Example:
            ```python
            claims = store.dataset("claims")
            store.save_dataset(claims, after=claims.version)
            ```
        """
        return self.tables.save(dataset, after)

    @public
    def dataset(self, name: str | None = None, ref: int | str | None = None) -> Dataset:
        """Open a version of a dataset. Its rows are loaded when they are first needed.

        Args:
            name: The dataset's name. Needed when the store holds several.
            ref: A version, as `2` or `"v2"`, or a tag. By default, the newest.

        Returns:
            The dataset.

        Example:
            ```python
            claims = store.dataset("claims")
            print(claims.classes, claims.size("train"))
            ```
        """
        name = self.tables.pick(name)
        number = None if ref is None else version_number(ref)
        if isinstance(ref, str) and number is None:
            number = read_tag(self.storage, name, ref).dataset_version
        return self.tables.get(name, number)

    @public
    def datasets(self) -> list[str]:
        """List the store's datasets.

        Returns:
            Their names, sorted.

        Example:
            ```python
            print(store.datasets())
            ```
        """
        return self.tables.names()

    @public
    @again_if_removed
    def read(
        self,
        feature: Feature,
        split: Splits = None,
        dataset: DatasetChoice = None,
        ids: Ids | None = None,
        columns: str | Sequence[str] = (),
    ) -> Features:
        """Read a feature's vectors, with their rows' ids and labels.

        Args:
            feature: MODEL:INPUT[:VIEW][@REF], as `features` lists them.
            split: One split or several. By default, all that are stored.
            dataset: The dataset's name. Needed when the store holds several.
            ids: Only the rows with these ids, in this order.
            columns: Columns of the table to bring along, in `columns`.

        Returns:
            The rows that have a vector, in table order unless `ids` is given.

        Example:
            ```python
            train = store.read("minilm:claim", "train", "claims")
            print(train.vectors.shape, train.labels[:3])
            ```
        """
        return self.resolve(feature, split, dataset, ids).read(columns)

    @public
    def batches(
        self,
        feature: Feature,
        split: Splits = None,
        dataset: DatasetChoice = None,
        ids: Ids | None = None,
        rows: int | None = None,
        columns: str | Sequence[str] = (),
    ) -> Iterator[Features]:
        """Read a feature a batch at a time, for data larger than memory.

        Args:
            feature: MODEL:INPUT[:VIEW][@REF], as `features` lists them.
            split: One split or several. By default, all that are stored.
            dataset: The dataset's name. Needed when the store holds several.
            ids: Only the rows with these ids, in this order.
            rows: Rows in a batch. By default, as many as make 32 MB.
            columns: Columns of the table to bring along, in each batch's `columns`.

        Returns:
            An iterator over what `read` gives, in the same order.

        Example:
            ```python
            for batch in store.batches("minilm:claim", "train", "claims", rows=16):
                print(batch.vectors.shape)
            ```
        """
        return self.resolve(feature, split, dataset, ids).batches(rows, columns)

    @public
    @again_if_removed
    def resolve(
        self, feature: Feature, split: Splits = None, dataset: DatasetChoice = None, ids: Ids | None = None
    ) -> Selection:
        """Find the rows that `read` would give, and leave their vectors in the store.

        Args:
            feature: MODEL:INPUT[:VIEW][@REF], as `features` lists them.
            split: One split or several. By default, all that are stored.
            dataset: The dataset's name. Needed when the store holds several.
            ids: Only the rows with these ids, in this order.

        Returns:
            The ids and labels. Its `take(positions)` loads vectors.

        Example:
            ```python
            train = store.resolve("minilm:claim", "train", "claims")
            print(train.take([0, 2]).shape)
            ```
        """
        name = self.feature_name(feature, dataset)
        table = dataset if isinstance(dataset, Dataset) else self.tables.pick(dataset)
        if split is None or isinstance(split, str):
            selection = resolving.resolve(self.storage, self.tables, name, split, table)
        else:
            selection = resolving.resolve_splits(self.storage, self.tables, name, split, table)
        return selection if ids is None else selection.with_ids(ids)

    @public
    @again_if_removed
    def features(self, dataset: DatasetChoice = None) -> Records[FeatureInfo]:
        """List the stored features, as `fstore ls` does.

        Args:
            dataset: Only this dataset's. By default, those of all.

        Returns:
            Each feature, with its version on each split.

        Example:
            ```python
            print([feature.name for feature in store.features("claims")])
            ```
        """
        tables = self.datasets() if dataset is None else [dataset]
        return Records(feature for table in tables for feature in list_features(self.storage, self._table(table)))

    @again_if_removed
    def latest(self, key: Key) -> Version | None:
        """A key's newest version, damaged or not."""
        return next(published(version_reservations(self.storage, key.path)), None)

    @public
    def import_vectors(
        self,
        feature: Feature,
        file: "File | ArrayLike",
        dataset: DatasetChoice = None,
        split: Splits = None,
        *,
        ids: File | Ids | None = None,
        table_order: bool = False,
        skip_unknown: bool = False,
        replace: bool = False,
    ) -> list[Version]:
        """Store vectors that were made elsewhere, as `fstore import` does.

        Args:
            feature: The MODEL:INPUT to store them as.
            file: A .npz or Parquet file with `ids` and `vectors`, a .npy file, or an array.
            dataset: The dataset's name. Needed when the store holds several.
            split: The splits that the file covers. By default, all.
            ids: For a .npy file or an array: its rows' ids, as a sequence or a file.
            table_order: For a .npy file or an array: its rows follow the dataset's table.
            skip_unknown: Skip the vectors whose ids the dataset doesn't have, rather than refuse the file.
            replace: Drop the stored vectors of the rows that the file doesn't name. By default, they stay.

        Returns:
            The new version of each split that changed.

        Example:
            ```python
            every = store.read("minilm:claim", dataset="claims")
            store.import_vectors("scaled:claim", 2 * every.vectors, "claims", ids=every.ids)
            store.rm("scaled:claim", dataset="claims")
            ```
        """
        from featurestore.store.transfer.importing import import_vectors

        return import_vectors(
            self.storage,
            self._table(dataset),
            self.feature_name(feature, dataset),
            file,
            splits=[split] if isinstance(split, str) else split or (),
            ids=ids,
            table_order=table_order,
            skip_unknown=skip_unknown,
            replace=replace,
        )

    @public
    def dump(
        self,
        feature: Feature,
        out: File,
        split: Splits = None,
        dataset: DatasetChoice = None,
        *,
        ids: File | None = None,
    ) -> "Dumped":
        """Write a feature's vectors to a file, in table order, with their ids, labels and splits.

        Args:
            feature: MODEL:INPUT[:VIEW][@REF], as `features` lists them.
            out: A path that ends in .npz, .parquet or .npy. A .npy holds only the vectors.
            split: One split or several. By default, all that are stored.
            dataset: The dataset's name. Needed when the store holds several.
            ids: A file for the ids. By default, NAME.ids.txt beside a .npy.

        Returns:
            What was written.

        Example:
            ```python
            store.dump("minilm:claim", "claim.npz", dataset="claims")
            ```
        """
        from featurestore.store.transfer.dumping import dump

        return dump(self.resolve(feature, split, dataset), Path(out), Path(ids) if ids else None)

    @public
    @again_if_removed
    def tag(self, name: str, dataset: DatasetChoice = None) -> Tag:
        """Pin a dataset and its current features, so that FEATURE@name always reads them.

        Args:
            name: The tag's name. Tags never move, so it must be new.
            dataset: The dataset's name. Needed when the store holds several.

        Returns:
            The tag. Stale and damaged features are skipped, with a warning.

        Example:
            ```python
            store.tag("baseline", "claims")
            store.read("minilm:claim@baseline", dataset="claims")
            ```
        """
        return make_tag(self.storage, self._table(dataset), name.removeprefix("@"))

    @public
    def tags(self, dataset: str | None = None) -> Records[Tag]:
        """List the tags.

        Args:
            dataset: Only this dataset's. By default, those of all.

        Returns:
            The tags, oldest first within each dataset.

        Example:
            ```python
            print([tag.name for tag in store.tags()])
            ```
        """
        names = [self.tables.pick(dataset)] if dataset else self.datasets()
        return Records(tag for name in names for tag in list_tags(self.storage, name))

    @public
    def show(self, feature: Feature, split: str | None = None, dataset: str | None = None) -> Records[Version]:
        """Find the versions behind a feature, even where a read would refuse them.

        Args:
            feature: MODEL:INPUT[:VIEW][@REF], as `features` lists them.
            split: Only this split.
            dataset: The dataset's name. Needed when the store holds several.

        Returns:
            A version for each split, with its recipe and provenance.

        Example:
            ```python
            [version] = store.show("minilm:claim", "train", "claims")
            print(version.recipe, version.skipped())
            ```
        """
        table = self.dataset(dataset)
        return Records(resolving.versions_behind(self.storage, table, self.feature_name(feature, table), split))

    @public
    @again_if_removed
    def log(
        self, feature: Feature | None = None, split: str | None = None, dataset: str | None = None
    ) -> Records[Event]:
        """List the versions of a dataset and its features, with what changed and why.

        Args:
            feature: Only this MODEL:INPUT.
            split: Only the features' versions on this split.
            dataset: The dataset's name. Needed when the store holds several.

        Returns:
            An event for each version, oldest first.

        Example:
            ```python
            for event in store.log(dataset="claims"):
                print(event.path, event.why)
            ```
        """
        name = self.tables.pick(dataset)
        folder = self._folder(name, feature) if feature else None
        return Records(history(self.storage, self.tables, name, folder, split and split_name(split)))

    @public
    def verify(self, *features: str, dataset: str | None = None) -> Verification:
        """Check every digest, and record the damage so that the next `materialize` recomputes just that.

        Args:
            *features: Only these, each as MODEL:INPUT.
            dataset: Only this dataset. By default, the whole store.

        Returns:
            What was checked and what is damaged.

        Example:
            ```python
            assert store.verify().ok
            ```
        """
        name = self.tables.pick(dataset) if dataset or features or not self.datasets() else None
        folders = [self._folder(str(name), feature) for feature in features]
        return Verifier(self.storage, self.tables).verify(name, folders)

    @public
    def rm(
        self,
        *targets: str,
        split: str | None = None,
        dataset: str | None = None,
        runs: bool = False,
        dry_run: bool = False,
        confirm: Confirm | None = None,
    ) -> Cleanup:
        """Delete features, versions, models, datasets, tags or runs. What a tag or a run needs is refused.

        Args:
            *targets: Each is MODEL:INPUT, MODEL:INPUT@v2, a model, a dataset, a @TAG or a run's id.
            split: Only the versions on this split.
            dataset: The dataset's name. Needed when the store holds several.
            runs: Also delete the runs that read the targets.
            dry_run: Only list what would be freed.
            confirm: Called with the plan. Nothing is deleted unless it returns True.

        Returns:
            What was freed.

        Example:
            ```python
            store.tag("draft", "claims")
            store.rm("@draft", dataset="claims")
            ```
        """

        def plan() -> Cleanup:
            names = [self.stored_names(target, dataset) for target in targets]
            return Removal(self.storage, self.tables, dataset, split).plan(names, runs)

        cleanup = carry_out(self.storage, plan, dry_run=dry_run, confirm=confirm)
        tidy(self.storage, cleanup)
        return cleanup

    @public
    def gc(
        self,
        dataset: str | None = None,
        *,
        keep_last: int | None = None,
        parts: bool = False,
        dry_run: bool = False,
        confirm: Confirm | None = None,
    ) -> Cleanup:
        """Free old versions that no tag or run names, and what stopped writers left behind.

        Args:
            dataset: Only this dataset's versions. By default, those of all.
            keep_last: Keep this many versions of each feature and split, and free older ones even if runs name them.
            parts: Also free the unpublished work that stopped jobs would resume from.
            dry_run: Only list what would be freed.
            confirm: Called with the plan. Nothing is deleted unless it returns True.

        Returns:
            What was freed, and what was kept.

        Example:
            ```python
            print(store.gc(dry_run=True).bytes)
            ```
        """

        @again_if_removed
        def plan() -> Cleanup:
            return plan_gc(self.storage, self.tables, dataset and self.tables.pick(dataset), keep_last, parts)

        return carry_out(self.storage, plan, dry_run=dry_run, confirm=confirm, runs_count=keep_last is None)

    def stored_names(self, text: str, dataset: DatasetChoice = None) -> str:
        """A model's name, a feature or a setup, with each hub id replaced by the name that it is stored under."""
        if not isinstance(text, str) or not hub_ids(text):
            return text
        name = dataset.name if isinstance(dataset, Dataset) else self.tables.pick(dataset)
        return with_stored_names(self.storage, name, text)

    def feature_name(self, feature: Feature, dataset: DatasetChoice = None) -> FeatureName:
        """Parse a feature's name, in which a hub id may stand for its model."""
        return parse_feature(self.stored_names(str(feature), dataset))

    def model_settings(self, dataset: str, model: str) -> Document | None:
        """The settings that a model was last run with: on this dataset, or else on any other."""
        return model_settings(self.storage, dataset, model)

    def all_model_settings(self) -> list[Document]:
        """The settings that each model was last run with on each dataset, newest first."""
        return all_model_settings(self.storage)

    def save_model_settings(self, dataset: str, model: str, settings: Document) -> None:
        """Record the settings that a model is being run with."""
        save_model_settings(self.storage, dataset, model, settings)

    def reusable(self, fingerprint: str, fresh: bool = False) -> ReusableVectors:
        """The stored vectors of a recipe, by content. With `fresh`, only those that are written from now on."""
        return ReusableVectors(self.storage, fingerprint, fresh)

    def _folder(self, dataset: str, feature: Feature) -> str:
        name = self.feature_name(feature, dataset)
        folder = f"{dataset}/{name.model}/{name.input}"
        if not version_reservations(self.storage, folder):
            find_feature(self.storage, self.dataset(dataset), name)  # raises, naming the nearest
        return folder

    def _table(self, dataset: DatasetChoice) -> Dataset:
        return dataset if isinstance(dataset, Dataset) else self.dataset(dataset)


@public
def open(location: File | Store = "store") -> Store:
    """Open a store. Nothing is created before the first write.

    Args:
        location: A folder, or s3://bucket/prefix. A `Store` is returned as it is.

    Returns:
        The store.

    Example:
        ```python
        store = featurestore.open("store")
        ```
    """
    return location if isinstance(location, Store) else Store(location)


def _storage_for(location: str) -> Storage:
    if location.startswith(s3.SCHEME):
        return Bucket(location)
    if "://" in location or location.startswith("s3:") or not location:
        raise InputError("A store is a folder or s3://bucket/prefix. Check --store and FSTORE_STORE.")
    if Path(location).is_file():
        raise InputError(f"{location} is a file, and a store is a folder. Choose another --store.")
    return Folder(location)
