"""Tags: a name for one version of a dataset and of each of its features."""

from dataclasses import asdict, dataclass

from featurestore.datasets.dataset import Dataset
from featurestore.errors import InputError, NotFoundError, suggest, warn
from featurestore.store.catalog.pins import first_removed, pinned_paths, reservation_at
from featurestore.store.features.current import list_features
from featurestore.store.features.versions import Version, published
from featurestore.store.io.documents import DamagedFileError, now, read_document, seal, well_formed
from featurestore.store.io.storage import Storage
from featurestore.store.keys import version_number
from featurestore.util.names import check_name

TAGS = "_fstore/tags"


@dataclass(frozen=True)
class Tag:
    """A name for one version of a dataset and of each of its features.

    Attributes:
        name: The name, without its @.
        dataset: The dataset's name.
        dataset_version: The version of the dataset that it pins.
        versions: The paths of the features' versions that it pins.
        created: When it was made, in ISO 8601 and UTC.
    """

    name: str
    dataset: str
    dataset_version: int
    versions: list[str]
    created: str

    def load(self, storage: Storage, folder: str) -> list[Version]:
        """Its versions below a folder."""
        with well_formed(tag_path(self.dataset, self.name)):
            reservations = [reservation_at(storage, path) for path in self.versions if path.rsplit("/", 2)[0] == folder]
        return [version.checked() for version in published(reservations)]


def tag_path(dataset: str, name: str) -> str:
    return f"{TAGS}/{check_name('dataset', dataset)}/{check_name('tag', name)}.json"


def tag_names(storage: Storage, dataset: str) -> list[str]:
    entries = storage.walk(f"{TAGS}/{check_name('dataset', dataset)}")
    return sorted(e.path.rpartition("/")[2].removesuffix(".json") for e in entries if e.path.endswith(".json"))


def read_tag(storage: Storage, dataset: str, name: str) -> Tag:
    path = tag_path(dataset, name)
    if (record := read_document(storage, path)) is None:
        if name in (known := tag_names(storage, dataset)):
            raise DamagedFileError(path, f"Restore it from a copy, or delete it with `fstore rm @{name}`.")
        raise NotFoundError(
            f"The dataset {dataset!r} has no tag {name!r}. {suggest(name, known) or 'See `fstore tag`.'}"
        )
    with well_formed(path):
        versions = [str(version) for version in record["versions"]]
        return Tag(name, dataset, int(record["dataset_version"]), versions, str(record["created"]))


def list_tags(storage: Storage, dataset: str) -> list[Tag]:
    tags = []
    for name in tag_names(storage, dataset):
        try:
            tags.append(read_tag(storage, dataset, name))
        except (DamagedFileError, NotFoundError) as error:
            warn(str(error))
    return sorted(tags, key=lambda tag: tag.created)


def make_tag(storage: Storage, dataset: Dataset, name: str) -> Tag:
    path = tag_path(dataset.name, name)
    if version_number(name) is not None:
        raise InputError(f"@{name} names a version, so it can't be a tag. Try a name such as 'release-{name[1:]}'.")
    versions = []
    for feature in list_features(storage, dataset):
        if feature.stale or any(version.damaged for version in feature.splits.values()):
            warn(f"{feature.name} is skipped, and not in the tag. {feature.stale or 'It is damaged.'}")
        else:
            versions += [version.path for version in feature.splits.values()]
    tag = Tag(name, dataset.name, dataset.version, versions, now())
    if not storage.create(path, seal(path, asdict(tag))):
        raise InputError(f"The tag {name!r} exists, and tags never move. Choose another name, or `fstore rm @{name}`.")
    if error := first_removed(storage, pinned_paths(asdict(tag))):
        storage.delete([path])
        raise error
    return tag
