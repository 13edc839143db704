"""The vectors that blocks are made of: stored features, or a model's views of a sample."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from featurestore.datasets import Dataset
from featurestore.errors import FstoreError, InputError, NotFoundError, warn
from featurestore.evaluation.folds import train_split_of
from featurestore.evaluation.setups import Joined, Setup
from featurestore.evaluation.setups.spaces import PROJECTED, SHARED_VIEWS
from featurestore.models.traits import Traits
from featurestore.models.views import TOKENS, View
from featurestore.store import FeatureName, Store
from featurestore.store.features.current import FeatureInfo
from featurestore.util.arrays.joins import positions_of
from featurestore.workflows.auto.pool import Pool


@dataclass(frozen=True, eq=False)
class Source:
    """One view of one feature, over the rows of a pool.

    Attributes:
        read: Gives the vectors of some rows, whose numbers ascend, with NaN for a row that has none.
        columns: Those that it shows. They are unknown for vectors that were imported under another name.
        traits: Those of its model, or None if it was imported.
    """

    name: FeatureName
    width: int
    present: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    columns: tuple[str, ...]
    kinds: tuple[str, ...]
    view: str
    traits: Traits | None

    @property
    def cost(self) -> float:
        return view_cost(self.traits, self.kinds, self.view) if self.traits else 0.0

    @property
    def is_usual(self) -> bool:
        """Whether it is the view that its model was trained to give, or was imported."""
        return self.traits is None or self.view == usual_view(self.traits.poolings, self.traits.default_view)

    @property
    def space(self) -> Hashable:
        """Equal for sources that `~` may compare. Of imported vectors only the width is known."""
        if self.traits is None:
            return self.width
        tower = None if self.view in SHARED_VIEWS else self.traits.tower_for(self.kinds)
        return self.name.model, self.view, tower, self.width


class StoredFeature:
    """One view of a stored feature, with the rows that it has in each split."""

    def __init__(self, store: Store, name: FeatureName, dataset: Dataset) -> None:
        self.name = name
        self.setup = Setup(store, str(name), dataset)
        if self.setup.dataset.version != dataset.version:
            raise InputError(f"{name} is of an older version of the table, and auto reads today's. Leave out its ref.")
        wanted = (train_split_of(dataset), "val", "test")
        splits = [split for split in dict.fromkeys(wanted) if split in self.setup.splits and dataset.labelled(split)]
        self.rows: dict[str, Joined] = {split: self.setup.join(split, labelled=False) for split in splits}

    def source(self, pool: Pool) -> Source:
        first = self.rows[pool.splits[0]].selections[0]

        def read(numbers: np.ndarray) -> np.ndarray:
            return np.concatenate([self._read(split, positions) for split, positions in pool.by_split(numbers)])

        present = [np.isin(positions, self.rows[split].positions) for split, positions in pool.positions.items()]
        columns = pool.dataset.inputs.get(self.name.input, ())
        kinds = tuple(map(pool.dataset.roles.kind, columns))
        traits = None if first.version.imported else Traits.from_json(first.version.settings["traits"])
        return Source(self.name, first.width, np.concatenate(present), read, columns, kinds, first.view, traits)

    def _read(self, split: str, positions: np.ndarray) -> np.ndarray:
        [selection] = self.rows[split].selections
        places = positions_of(positions, self.rows[split].positions)
        vectors = np.full((len(positions), selection.width), np.nan, np.float32)
        vectors[places >= 0] = selection.take(places[places >= 0])
        return vectors


def view_cost(traits: Traits, kinds: Sequence[str], view: str) -> float:
    """About the work of a view, by the size of the layers that it needs and the number of cells that they are shown."""
    tower = traits.towers[str(traits.tower_for(kinds))]
    layer = View.parse(view).layer
    return float(len(kinds) * tower.width**2 * (max(tower.depth, 1) if layer is None else layer))


def usual_view(views: Sequence[str], default: str) -> str:
    """The view that a plain setup takes: that which the model was trained to give, if it is among these."""
    if PROJECTED in views and default not in SHARED_VIEWS:
        return PROJECTED
    return default if default in views else views[0]


def every_view(infos: Sequence[FeatureInfo]) -> list[FeatureName]:
    """A name for each view of some features, the usual one of each first."""
    names = []
    for info in infos:
        default = info.default_view if info.newest.imported else info.newest.settings["traits"]["default_view"]
        views = [view for view in info.views if not view.startswith(TOKENS)]
        for view in dict.fromkeys([usual_view(views, default), *views] if views else []):
            names.append(FeatureName(info.model, info.input, None if view == default == info.default_view else view))
    return names


def open_features(store: Store, dataset: Dataset, names: Sequence[FeatureName], strict: bool) -> list[StoredFeature]:
    """Resolve features. Unless `strict`, those that are stale or lack a split are skipped and named."""
    opened = []
    refused: dict[str, FstoreError] = {}
    for name in names:
        try:
            opened.append(StoredFeature(store, name, dataset))
        except FstoreError as error:
            refused[f"{name.model}:{name.input}"] = error
    fullest: Mapping[str, Joined] = max((each.rows for each in opened), key=len, default={})
    whole = []
    for each in opened:
        if missing := [split for split in fullest if split not in each.rows]:
            feature = f"{each.name.model}:{each.name.input}"
            refused[feature] = NotFoundError(f"{feature} is not stored for {missing[0]}. Materialize or import it.")
        else:
            whole.append(each)
    if refused and (strict or not whole):
        raise next(iter(refused.values()))
    for feature, reason in refused.items():
        warn(f"Skipped {feature}. {reason}")
    return whole


def rows_with_vectors(dataset: Dataset, features: Sequence[StoredFeature]) -> dict[str, np.ndarray]:
    """For each split, which rows have any of the features."""
    usable = {split: np.zeros(dataset.size(split), bool) for split in features[0].rows}
    for feature in features:
        for split, rows in usable.items():
            rows[feature.rows[split].positions] = True
    return usable
