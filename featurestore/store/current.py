"""Which versions a read with no ref takes: on each split, the newest that matches today's table."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.datasets.names import in_split_order
from featurestore.errors import DamagedError, NotFoundError, StaleError, suggest
from featurestore.store.backend import Backend
from featurestore.store.claims import Claim
from featurestore.store.documents import well_formed
from featurestore.store.joins import locate
from featurestore.store.keys import FeatureName
from featurestore.store.versions import Version, published, version_claims


@dataclass(frozen=True)
class FeatureInfo:
    """On each split, the version that a read takes; or else the newest, with what is wrong in `problems`."""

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
        versions = [version for version in self.splits.values() if not version.lost]
        shared = [view for view in self.newest.views if all(view in version.views for version in versions)]
        return {view: max(version.views[view] for version in versions) for view in shared}

    @property
    def default_view(self) -> str:
        return self.newest.default_view

    @property
    def newest(self) -> Version:
        return max(self.splits.values(), key=lambda version: version.created)

    @property
    def stale(self) -> str | None:
        """Why a read of some split would be refused."""
        return next(iter(self.problems.values()), None)

    def version(self, split: str) -> Version:
        if split not in self.splits:
            raise NotFoundError(f"{self.name} is not stored for {split}. Run `{mend_command(self.newest, split)}`.")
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


def list_features(backend: Backend, dataset: Dataset, folder: str = "") -> list[FeatureInfo]:
    lines: defaultdict[str, list[Claim]] = defaultdict(list)
    for claim in version_claims(backend, folder or dataset.name):
        if claim.line.rpartition("/")[2] in dataset.splits:
            lines[claim.line].append(claim)
    features: defaultdict[tuple[str, str], dict[str, tuple[Version, bool]]] = defaultdict(dict)
    for choice in backend.map_small(lambda claims: _choose(published(claims), dataset), lines.values()):
        if choice:
            key = choice[0].key
            features[key.model, key.input][key.split] = choice
    return [_describe(dataset.name, model, input, choices) for (model, input), choices in sorted(features.items())]


def find_feature(backend: Backend, dataset: Dataset, name: FeatureName) -> FeatureInfo:
    if found := list_features(backend, dataset, f"{dataset.name}/{name.model}/{name.input}"):
        return found[0]
    known = [feature.name for feature in list_features(backend, dataset)]
    raise NotFoundError(
        f"The dataset {dataset.name!r} has no feature {name.model}:{name.input}. "
        f"{suggest(f'{name.model}:{name.input}', known)}".rstrip()
        + f"\nMake it with `fstore materialize --model {name.model} --input {name.input}`, or `fstore import`."
    )


def mend_command(version: Version, split: str | None = None) -> str:
    key = version.key
    where = f"--dataset {key.dataset}" + (f" --split {split}" if split else "")
    if version.imported:
        return f"fstore import {key.feature} FILE {where}"
    return f"fstore materialize --model {key.model} --input {key.input} {where}"


def row_digests(dataset: Dataset, input: str, split: str) -> np.ndarray:
    """A content digest for every row of a split; blank where the dataset can't tell what the row shows."""
    digests = np.zeros(dataset.size(split), "S16")
    if input in dataset.inputs:
        contents = dataset.contents(input, split)
        digests[contents.positions] = contents.digests
    return digests


def _choose(newest_first: Iterable[Version], dataset: Dataset) -> tuple[Version, bool] | None:
    """A version, and whether it matches. One whose manifest is lost might have, so nothing older takes its place."""
    newest = None
    for version in newest_first:
        if version.lost:
            return version, False
        if _matches(version, dataset):
            return version, True
        newest = newest or version
    return (newest, False) if newest else None


def _matches(version: Version, dataset: Dataset) -> bool:
    _, _, input, split = version.key
    if not version.imported:
        return input in dataset.inputs and version.signature == dataset.signature(input, split)
    if version.dataset_version == dataset.version:
        return True
    # Imported vectors follow their ids, while no row is new and none shows something else.
    try:
        ids = dataset.rows(split).ids
        positions = locate(ids, version.ids())
        held = positions >= 0
        then, now = version.digests()[positions[held]], row_digests(dataset, input, split)[held]
        edited = (then != now) & (then != b"") & (now != b"")
        return not edited.any() and version.skipped().keys() >= set(ids[~held].tolist())
    except DamagedError:
        return True  # so that the read fails on the damage, rather than take an older version


def _is_half_imported(versions: list[Version]) -> bool:
    """Splits are published one by one, so an import that was stopped leaves new vectors beside old ones."""
    imports = [version.provenance for version in versions if version.imported]
    with well_formed(versions[0].claim.manifest_path):
        return any(
            version.key.split in made.get("splits", ()) and version.created < made["started"]
            for made in imports
            for version in versions
        )


def _describe(dataset: str, model: str, input: str, choices: dict[str, tuple[Version, bool]]) -> FeatureInfo:
    splits = {split: choices[split][0] for split in in_split_order(choices)}
    matching = [version for version, matches in choices.values() if matches]
    recipes = {version.fingerprint or version.views[version.default_view] for version in matching}
    problems = {}
    for split, version in splits.items():
        if version.lost:
            problems[split] = f"{version.path} has lost its manifest."
        elif not choices[split][1]:
            problems[split] = f"The {split} rows have changed since {model}:{input} was made."
        elif len(recipes) > 1:
            problems[split] = f"The splits of {model}:{input} come from different recipes."
        elif _is_half_imported(matching):
            problems[split] = f"An import of {model}:{input} has replaced only some of the splits that it covers."
        else:
            continue
        problems[split] += f" Run `{mend_command(version)}`."
    return FeatureInfo(dataset, model, input, splits, problems)
