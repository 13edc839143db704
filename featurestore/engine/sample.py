"""Trying a model's views on some of a dataset's rows. Nothing is published, and a later job reuses the vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.stored_recipe import computed
from featurestore.engine.targets import AskedViews, Target, towers_by_input
from featurestore.models.settings import ModelSettings
from featurestore.store import Key, ReusableVectors, Store


@dataclass(frozen=True, eq=False)
class Sampled:
    """One input's vectors for the sampled rows, split after split, in the order that they were asked for."""

    vectors: dict[str, np.ndarray]  # by view; a skipped row is NaN
    truncated: np.ndarray


def embed_sample(
    store: Store,
    settings: ModelSettings,
    dataset: Dataset,
    positions: Mapping[str, np.ndarray],
    views: Mapping[str, Sequence[str]],
    machine: Machine,
) -> dict[str, Sampled]:
    """Each input's `views`, for the rows at some `positions` of each split. The model is loaded once, if at all."""
    towers = towers_by_input(dataset, settings, list(views))

    def targets_in(table: Dataset) -> list[Target]:
        targets = []
        for name, tower in towers.items():
            named = AskedViews(views[name]).of(settings.traits, tower)
            for split, chosen in positions.items():
                target = Target(Key(table.name, settings.name, name, split), table, tower, named, None)
                target.keep(np.isin(target.contents.positions, chosen))
                targets.append(target)
        return targets

    with computed(store, settings, dataset, targets_in, machine) as (targets, reusable):
        return {
            name: _sampled(reusable, [target for target in targets if target.key.input == name], positions)
            for name in towers
        }


def _sampled(reusable: ReusableVectors, targets: Sequence[Target], positions: Mapping[str, np.ndarray]) -> Sampled:
    by_split = []
    for target in targets:
        digests = np.zeros(target.dataset.size(target.key.split), "S16")
        digests[target.contents.positions] = target.contents.digests
        by_split.append(digests[positions[target.key.split]])
    digests = np.concatenate(by_split)
    shown = digests != b""
    found, cut = reusable.read(digests[shown], targets[0].views)
    truncated = np.zeros(len(digests), bool)
    truncated[shown] = cut
    vectors = {}
    for view, rows in found.items():
        vectors[view] = np.full((len(digests), rows.shape[1]), np.nan, np.float32)
        vectors[view][shown] = rows
    return Sampled(vectors, truncated)
