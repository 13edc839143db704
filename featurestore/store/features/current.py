"""Which versions a read with no ref takes: on each split, the newest that matches today's table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from featurestore.datasets.dataset import Dataset
from featurestore.errors import NotFoundError, StaleError, suggest
from featurestore.store.features.faults import fault_of
from featurestore.store.features.imported import is_up_to_date, removed_after, stopped_import
from featurestore.store.features.versions import Version, published, version_reservations
from featurestore.store.io.publishing import Reservation
from featurestore.store.io.storage import Storage
from featurestore.store.keys import FeatureName
from featurestore.util.names import in_split_order


@dataclass(frozen=True)
class FeatureInfo:
    """A stored feature, as `Store.features` lists it.

    Attributes:
        name: MODEL:INPUT.
        dataset: The dataset's name.
        model: The model's name in the store.
        input: The input that was embedded.
        splits: On each split, the version that a read takes, or else the newest.
        problems: For each split that a read would refuse, why.
        views: The width of each view that every split has.
        default_view: The view that a read takes if it names none.
    """

    dataset: str
    model: str
    input: str
    splits: dict[str, Version]
    problems: dict[str, str]

    @property
    def name(self) -> str:
        return f"{self.model}:{self.input}"

    @property
    def views(self) -> dict[str, int]:
        """The width of each view that every split has."""
        versions = [version for version in self.splits.values() if not version.manifest_damaged]
        shared = [view for view in self.newest.views if all(view in version.views for version in versions)]
        return {view: max(version.views[view] for version in versions) for view in shared}

    @property
    def default_view(self) -> str:
        """The newest split's default view, or another that every split has."""
        return default_view_of(list(self.splits.values()))

    @property
    def newest(self) -> Version:
        return max(self.splits.values(), key=lambda version: version.created)

    @property
    def stale(self) -> str | None:
        """Why a read of some split would be refused."""
        return next(iter(self.problems.values()), None)

    def version(self, split: str) -> Version:
        if split not in self.splits:
            raise NotFoundError(f"{self.name} is not stored for {split}. Run `{repair_command(self.newest, split)}`.")
        if split in self.problems:
            self.splits[split].checked()
            raise StaleError(self.problems[split])
        return self.splits[split]

    def to_json(self) -> dict[str, Any]:
        fields = ("name", "dataset", "model", "input", "views", "default_view", "stale")
        splits = {
            split: {name: getattr(version, name) for name in ("path", "rows", "n_skipped", "n_cut", "damaged")}
            | {"version": version.number}
            for split, version in self.splits.items()
        }
        precision = self.newest.recipe.get("precision")
        return {**{name: getattr(self, name) for name in fields}, "precision": precision, "splits": splits}


def default_view_of(versions: Sequence[Version]) -> str:
    """The view that a bare name reads. It is one for all splits, so that train and test are pooled alike."""
    newest = max(versions, key=lambda version: version.created)
    intact = [version for version in versions if not version.manifest_damaged]
    shared = [view for view in newest.views if all(view in version.views for version in intact)]
    defaults = [version.default_view for version in (newest, *versions)]
    return next((view for view in [*defaults, *shared] if view in shared), defaults[0])


def list_features(storage: Storage, dataset: Dataset, folder: str = "") -> list[FeatureInfo]:
    lines: defaultdict[str, list[Reservation]] = defaultdict(list)
    for reservation in version_reservations(storage, folder or dataset.name):
        if reservation.line.rpartition("/")[2] in dataset.splits:
            lines[reservation.line].append(reservation)
    features: defaultdict[tuple[str, str], dict[str, tuple[Version, bool]]] = defaultdict(dict)
    for choice in storage.map_small(lambda reservations: _choose(published(reservations), dataset), lines.values()):
        if choice:
            key = choice[0].key
            features[key.model, key.input][key.split] = choice
    return [_describe(dataset.name, model, input, choices) for (model, input), choices in sorted(features.items())]


def find_feature(storage: Storage, dataset: Dataset, name: FeatureName) -> FeatureInfo:
    if found := list_features(storage, dataset, f"{dataset.name}/{name.model}/{name.input}"):
        return found[0]
    known = [feature.name for feature in list_features(storage, dataset)]
    raise NotFoundError(
        f"The dataset {dataset.name!r} has no feature {name.model}:{name.input}. "
        f"{suggest(f'{name.model}:{name.input}', known)}".rstrip()
        + f"\nMake it with `fstore materialize --model {name.model} --input {name.input}`, or `fstore import`."
    )


def repair_command(version: Version, split: str | None = None) -> str:
    key = version.key
    where = f"--dataset {key.dataset}" + (f" --split {split}" if split else "")
    if version.imported:
        return f"fstore import {key.feature} FILE {where}"
    # Without --view, the model's own default would be added, and the feature's name would come to mean that.
    if version.settings.get("traits", {}).get("default_view") not in (None, version.default_view):
        where += f" --view {version.default_view}"
    return f"fstore materialize --model {key.model} --input {key.input} {where}"


def _choose(newest_first: Iterable[Version], dataset: Dataset) -> tuple[Version, bool] | None:
    """A split's version, and whether it matches the table.

    An older one stands in for the newest only if it has the same recipe. An import holds all that is left of the
    earlier ones, and a version whose manifest is damaged might have matched, so nothing stands in for those.
    """
    versions = iter(newest_first)
    if (newest := next(versions, None)) is None:
        return None
    if newest.imported:
        return newest, is_up_to_date(newest, dataset)
    for version in chain([newest], versions):
        if version.manifest_damaged:
            return version, False
        if version.fingerprint == newest.fingerprint and _matches(version, dataset):
            return version, True
    return newest, False


def _matches(version: Version, dataset: Dataset) -> bool:
    _, _, input, split = version.key
    return input in dataset.inputs and version.signature == dataset.signature(input, split)


def _recipe(version: Version) -> str | int:
    """What must be equal for two splits' vectors to be read together."""
    return version.fingerprint or version.views[version.default_view]


def _why_uneven(versions: list[Version]) -> str:
    """Why some splits hold a later import than others."""
    feature = versions[0].key.feature
    for version in versions:
        if removed := removed_after(version):
            return f"v{removed} of {feature} was removed on {version.key.split} alone, so its splits mix two imports."
    return f"An import of {feature} has replaced only some of the splits that it covers."


def _describe(dataset: str, model: str, input: str, choices: dict[str, tuple[Version, bool]]) -> FeatureInfo:
    splits = {split: choices[split][0] for split in in_split_order(choices)}
    matching = [version for version, matches in choices.values() if matches]
    newest = max(splits.values(), key=lambda version: version.created)
    recipes = {_recipe(version) for version in (*matching, newest) if not version.manifest_damaged}
    problems = {}
    for split, version in splits.items():
        if version.manifest_damaged:
            problems[split] = f"{version.path} has a missing or damaged manifest."
        elif not choices[split][1]:
            problems[split] = f"The {split} rows have changed since {model}:{input} was made."
        elif fault := fault_of(version):
            problems[split] = f"The {split} split of {model}:{input} {fault}."
        elif len(recipes) > 1:
            problems[split] = f"The splits of {model}:{input} come from different recipes."
        elif stopped_import(matching):
            problems[split] = _why_uneven(matching)
        else:
            continue
        problems[split] += f" Run `{repair_command(version)}`."
    return FeatureInfo(dataset, model, input, splits, problems)
