"""From a feature's name to the versions and rows that it means."""

from collections.abc import Sequence

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError, NotFoundError, suggest, warn
from featurestore.store.catalog.tags import read_tag
from featurestore.store.features.current import default_view_of, find_feature
from featurestore.store.features.selection import Selection, select
from featurestore.store.features.versions import Version, published, version_reservations
from featurestore.store.io.storage import Storage
from featurestore.store.keys import FeatureName, version_number
from featurestore.store.tables.versions import Tables
from featurestore.util.names import in_split_order, split_name


def resolve(
    storage: Storage, tables: Tables, name: FeatureName, split: str | None, dataset: Dataset | str
) -> Selection:
    """The rows that a feature's name means, on one split or on all that are stored."""
    split = split and split_name(split)
    if name.ref:
        dataset_name = dataset if isinstance(dataset, str) else dataset.name
        versions, table = pinned_versions(storage, dataset_name, name, split)
        dataset = tables.get(dataset_name, table)
        default_view = default_view_of(versions)
        versions = [version for version in versions if split in (None, version.key.split)]
    else:
        dataset = tables.get(dataset) if isinstance(dataset, str) else dataset
        if split:
            dataset.size(split)  # refuses an unknown split
        feature = find_feature(storage, dataset, name)
        versions = [feature.version(each) for each in ([split] if split else feature.splits)]
        default_view = feature.default_view
    missing = set(dataset.splits).difference(version.key.split for version in versions)
    if missing and not split:
        warn(f"{name} is not stored for {', '.join(in_split_order(missing))}, so those rows are skipped.")
    view = name.view or default_view
    for version in versions:
        if view not in version.views:
            raise NotFoundError(
                f"{version.path} has no view {view!r}. {suggest(view, version.views)} "
                "Views are added by `fstore materialize` with --view, --pooling or --layer."
            )
    return select(dataset, versions, view)


def resolve_splits(
    storage: Storage, tables: Tables, name: FeatureName, splits: Sequence[str], dataset: Dataset | str
) -> Selection:
    """Several splits as one selection, in table order."""
    if not splits:
        raise InputError("The list of splits is empty. Name some, or give None for all.")
    dataset = tables.get(dataset) if isinstance(dataset, str) and not name.ref else dataset
    selections = [resolve(storage, tables, name, split, dataset) for split in in_split_order(map(split_name, splits))]
    if len({(each.dataset.version, each.version.fingerprint, each.view, each.width) for each in selections}) > 1:
        raise InputError(f"The splits of {name} come from different tables or recipes. Read each alone, or use a tag.")
    return select(selections[0].dataset, [each.version for each in selections], selections[0].view)


def versions_behind(storage: Storage, dataset: Dataset, name: FeatureName, split: str | None) -> list[Version]:
    split = split and split_name(split)
    if name.ref:
        return [v for v in pinned_versions(storage, dataset.name, name, split)[0] if split in (None, v.key.split)]
    feature = find_feature(storage, dataset, name)
    if feature.stale:
        warn(feature.stale)
    return [feature.splits.get(split) or feature.version(split)] if split else list(feature.splits.values())


def pinned_versions(storage: Storage, dataset: str, name: FeatureName, split: str | None) -> tuple[list[Version], int]:
    """The versions that a ref names, and their table's number. A tag gives those of all splits."""
    assert name.ref
    folder = f"{dataset}/{name.model}/{name.input}"
    reservations = version_reservations(storage, folder)
    if (number := version_number(name.ref)) is not None:
        reservations = [
            reservation
            for reservation in reservations
            if reservation.number == number and (not split or reservation.line.endswith(f"/{split}"))
        ]
        versions = [version.checked() for version in published(reservations)]
        if len(versions) > 1:
            splits = ", ".join(in_split_order(version.key.split for version in versions))
            raise InputError(f"@{name.ref} is a version of one split. Name it with --split ({splits}), or use a tag.")
        table = versions[0].dataset_version if versions else 0
    else:
        tag = read_tag(storage, dataset, name.ref)
        versions = tag.load(storage, folder)
        table = tag.dataset_version
    if not any(split in (None, version.key.split) for version in versions):
        where = f" for {split}" if split else ""
        raise NotFoundError(f"The store has no {name}{where}. See `fstore log {name.model}:{name.input}`.")
    return versions, table
