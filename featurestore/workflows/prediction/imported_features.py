"""The imported vectors that a saved run may be given: those of the import that it learnt from, and additions to it."""

from typing import Any

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.stored_recipe import Embedded
from featurestore.evaluation.runs.run import Run
from featurestore.store import FeatureName, Store
from featurestore.store.features import imported
from featurestore.store.features.versions import Version
from featurestore.store.io.blocks import reorder
from featurestore.util.names import parts_of

Feature = dict[str, Any]  # an entry of `Run.features`


def is_replaced(store: Store, run: Run, feature: Feature, split: str) -> bool:
    """Whether the vectors that the run was fitted on, or those of the split, have been replaced since."""
    newest = imported.newest_versions(store.storage, run.dataset, feature["model"], feature["input"])
    for train in parts_of(str(run.train_split)):
        if train not in newest or not newest[train].checked().imported:
            return True
        if imported.unchanged_since(newest[train]) > feature["versions"][train]:
            return True
    if imported.stopped_import([version for version in newest.values() if version.imported]):
        return True
    if split not in newest:
        return False
    version = newest[split].checked()
    return version.views != {feature["view"]: feature["width"]} or imported.last_replaced(version) > run.created


def current_vectors(store: Store, feature: Feature, dataset: Dataset, split: str) -> Embedded:
    """The feature's newest vectors, for the rows that still show what they were imported for."""
    newest = imported.newest_versions(store.storage, dataset.name, feature["model"], feature["input"])
    views = {feature["view"]: feature["width"]}
    return _matched(feature, dataset, split, [version for version in newest.values() if version.views == views])


def pinned_vectors(store: Store, feature: Feature, dataset: Dataset, split: str) -> Embedded:
    """The vectors that the run read of one of its splits."""
    name = FeatureName(feature["model"], feature["input"], ref=f"v{feature['versions'][split]}")
    return _matched(feature, dataset, split, store.show(name, split, dataset.name))


def _matched(feature: Feature, dataset: Dataset, split: str, versions: list[Version]) -> Embedded:
    name = FeatureName(feature["model"], feature["input"])
    ids = dataset.rows(split).ids
    matches = imported.match_rows(dataset, split, versions)
    skipped = dict.fromkeys(ids[~matches.found].tolist(), f"{name} has no vector for it")
    skipped |= dict.fromkeys(ids[matches.edited].tolist(), f"it was edited after {name} was imported")
    return Embedded(
        np.flatnonzero(matches.found & ~matches.edited),
        lambda rows: reorder(matches.vectors(rows, np.arange(len(rows))), len(rows), feature["width"]),
        skipped,
    )
