"""What `rm` frees: the features, versions, models, datasets, tags and runs that the user names."""

from collections.abc import Sequence

from featurestore.errors import InputError, NotFoundError, suggest
from featurestore.store.catalog.runs import RECORD, Runs, run_folder
from featurestore.store.catalog.settings import settings_path
from featurestore.store.catalog.tags import TAGS, tag_names, tag_path
from featurestore.store.features.versions import list_versions, version_reservations
from featurestore.store.io.publishing import Reservation
from featurestore.store.io.root import METADATA, parent_groups
from featurestore.store.io.storage import Storage
from featurestore.store.keys import parse_feature, version_number
from featurestore.store.tables.versions import TABLES, Tables
from featurestore.store.upkeep.deleting import Cleanup, Item, Pins, version_items
from featurestore.util.names import in_split_order, split_name


class Removal:
    """Gathers what some targets name."""

    def __init__(self, storage: Storage, tables: Tables, dataset: str | None, split: str | None) -> None:
        self._storage = storage
        self._tables = tables
        self._dataset = dataset
        self._split = split and split_name(split)
        self._reservations: dict[str, Reservation] = {}
        self._pins: dict[str, Item] = {}

    def plan(self, targets: Sequence[str], with_runs: bool) -> Cleanup:
        for target in targets:
            self._add(target)
        pins = Pins.read(self._storage, without=self._pins)
        for path in self._reservations:
            if tags := pins.tags.get(path):
                tag = "@" + tags[0].partition("@")[2]
                raise InputError(f"The tag {tag} needs {path}. To delete both, name {tag} as well.")
            runs = pins.runs.get(path, [])
            if runs and not with_runs:
                more = f" and {len(runs) - 1} more" if len(runs) > 1 else ""
                raise InputError(f"The run {runs[-1]}{more} read {path}. To delete those runs as well, add --runs.")
            for run in runs:
                self._add_run(run)
        reservations = [reservation.as_published() for reservation in self._reservations.values()]
        versions = version_items(self._storage, [c for c in reservations if not c.path.startswith(TABLES)], "version")
        tables = version_items(self._storage, [c for c in reservations if c.path.startswith(TABLES)], "table")
        return Cleanup([*self._pins.values(), *versions, *tables])

    def _add(self, target: str) -> None:
        if target.startswith("@"):
            return self._add_tag(target[1:])
        if ":" in target:
            return self._add_feature(target)
        runs = Runs(self._storage).ids()
        datasets = self._tables.names()
        if target in runs:
            return self._add_run(target)
        # With --dataset, a bare name is first of all a model of that dataset.
        if target in datasets and not self._dataset and any(target in self._models(name) for name in datasets):
            raise InputError(
                f"{target!r} is a dataset and a model. Give --dataset {target!r} for the dataset, "
                "or the --dataset that holds the model."
            )
        if target in datasets and self._dataset in (None, target) and target not in self._models(target):
            return self._add_dataset(target)
        dataset = self._tables.pick(self._dataset)
        if target not in (models := self._models(dataset)):
            hint = suggest(target, [*models, *([] if self._dataset else datasets), *runs])
            raise NotFoundError(f"The store has no model, dataset or run {target!r}. {hint}")
        return self._add_versions(f"{dataset}/{target}", target)

    def _models(self, dataset: str) -> list[str]:
        return sorted(
            {
                reservation.line.split("/")[1]
                for reservation in version_reservations(self._storage, self._tables.pick(dataset))
            }
        )

    def _add_tag(self, name: str) -> None:
        dataset = self._tables.pick(self._dataset)
        if name not in (known := tag_names(self._storage, dataset)):
            raise NotFoundError(f"The dataset {dataset!r} has no tag {name!r}. {suggest(name, known)}")
        path = tag_path(dataset, name)
        files = [entry for entry in self._storage.walk(f"{TAGS}/{dataset}") if entry.path == path]
        self._pins[f"{dataset}@{name}"] = Item(path, "tag", files)

    def _add_run(self, run: str) -> None:
        files = sorted(self._storage.walk(run_folder(run)), key=lambda entry: not entry.path.endswith(RECORD))
        self._pins[run] = Item(run_folder(run), "run", files)

    def _add_feature(self, target: str) -> None:
        name = parse_feature(target)
        number = version_number(name.ref) if name.ref else None
        if name.view or (name.ref and number is None):
            raise InputError(
                f"Versions are deleted whole. Name {name.model}:{name.input}, {name.model}:{name.input}@vN or a @TAG."
            )
        self._add_versions(f"{self._tables.pick(self._dataset)}/{name.model}/{name.input}", target, number)

    def _add_versions(self, folder: str, target: str, number: int | None = None) -> None:
        versions = list_versions(self._storage, folder)
        chosen = [v for v in versions if number in (None, v.number) and self._split in (None, v.key.split)]
        if not chosen:
            where = f" for {self._split}" if self._split else ""
            raise NotFoundError(f"The store has no {target}{where}. `fstore log` shows what it has.")
        if number is not None and len(chosen) > 1:
            splits = ", ".join(in_split_order(version.key.split for version in chosen))
            raise InputError(f"@v{number} is a version of one split. Name it with --split ({splits}).")
        self._reservations.update((version.path, version.reservation) for version in chosen)

    def _add_dataset(self, name: str) -> None:
        if self._split:
            raise InputError("A dataset is deleted whole. To drop a split, add the dataset again without it.")
        self._reservations.update((version.path, version.reservation) for version in list_versions(self._storage, name))
        self._reservations.update((reservation.path, reservation) for reservation in self._tables.reservations(name))


def tidy(storage: Storage, cleanup: Cleanup) -> None:
    """Drop the Zarr groups, and the model settings, that no version is left under."""
    paths = [item.path for item in cleanup.items if item.kind == "version" and cleanup.done]
    for group in {group for path in paths for group in parent_groups(path)}:
        folder = group.removesuffix(f"/{METADATA}")
        if not version_reservations(storage, folder):
            storage.delete([group])
            if folder.count("/") == 1:  # DATASET/MODEL
                storage.delete([settings_path(*folder.split("/"))])
