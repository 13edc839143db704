"""Step 1: find the distinct contents that have no vector, and put those that share work together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from featurestore.datasets import Cell, Dataset
from featurestore.engine.rows.windows import Samples, Window
from featurestore.engine.targets import Target
from featurestore.models.recipe import Recipe
from featurestore.store import ReusableVectors, Store

WINDOW = 4096  # texts that are prepared and sorted together
IMAGE_WEIGHT = 32  # a prepared image takes the room of this many texts


@dataclass
class Work:
    """Contents for one tower. Each is named by a row that shows it: sources[source][position]."""

    tower: str
    views: list[str]
    sources: list[tuple[str, str]]  # input and split
    source: np.ndarray
    positions: np.ndarray
    digests: np.ndarray
    weights: np.ndarray  # the room that a row of each source takes in a window
    clusters: np.ndarray  # rows that share an image or a prefix lie together, and have one number

    def __len__(self) -> int:
        return len(self.digests)

    def divided(self, count: int = 1) -> Iterator["Work"]:
        """Divide the work into windows' worth: `count` or more, as far as that divides no cluster."""
        weights = self.weights[self.source]
        starts = _window_starts(weights, self.clusters, min(WINDOW, weights.sum() / count))
        for start, end in pairwise([*starts, len(self)]):
            yield self.subset(np.arange(start, end))

    def windows(self, dataset: Dataset) -> Iterator[Window]:
        return (piece.window(dataset) for piece in self.divided())

    def subset(self, chosen: np.ndarray) -> "Work":
        arrays = (self.source[chosen], self.positions[chosen], self.digests[chosen])
        return Work(self.tower, self.views, self.sources, *arrays, self.weights, self.clusters[chosen])

    def sample(self, size: int) -> "Work":
        return self.subset(np.random.default_rng(0).choice(len(self), min(size, len(self)), replace=False))

    def window(self, dataset: Dataset) -> Window:
        """Read the rows' cells from the dataset."""
        order = np.lexsort((self.positions, self.source))
        rows: list[tuple[Cell, ...]] = []
        names: list[str] = []
        for index in np.unique(self.source):
            (name, split) = self.sources[index]
            positions = self.positions[order][self.source[order] == index]
            rows += dataset.shown(name, split, positions)
            ids = dataset.table.take("id", dataset.table_positions(split)[positions])  # a worker never holds them all
            names += [f"{name} of row {row!r} in {split}" for row in ids]
        return Window(self.digests[order], rows, names)


def reusable_for(
    store: Store, recipe: Recipe, fresh: bool = False, beside: ReusableVectors | None = None
) -> ReusableVectors:
    """A recipe's stored vectors. A text that fits one window has the same as where long texts are cut."""
    uncut = store.reusable(recipe.with_long("cut").fingerprint) if recipe.long else None
    return ReusableVectors(store.storage, recipe.fingerprint, fresh, beside, uncut)


def samples(works: Sequence[Work], dataset: Dataset, size: int = 64) -> Samples:
    """A few rows of each work, for checking a model on."""
    return {work.tower: (work.sample(size).window(dataset), work.views) for work in works}


def plan(targets: Sequence[Target], reusable: ReusableVectors) -> list[Work]:
    """What must be computed for the targets: one work for each tower that has any."""
    towers = dict.fromkeys(target.tower for target in targets)
    works = (_plan_tower([target for target in targets if target.tower == tower], reusable) for tower in towers)
    return [work for work in works if work is not None]


def _plan_tower(targets: Sequence[Target], reusable: ReusableVectors) -> Work | None:
    gaps = []
    views = []
    for target in targets:
        missing, missing_views = reusable.gaps(target.contents.digests, target.views)
        if missing.any():
            gaps.append((target, missing))
            views += missing_views
    if not gaps:
        return None
    targets = [target for target, _ in gaps]
    digests = np.concatenate([target.contents.digests[missing] for target, missing in gaps])
    by_target = [target.contents.positions[missing] for target, missing in gaps]
    distinct = np.unique(digests, return_index=True)[1]
    source = np.repeat(np.arange(len(targets)), [len(positions) for positions in by_target])[distinct]
    positions = np.concatenate(by_target)[distinct]
    anchors = np.concatenate([_anchors(target, chosen) for target, chosen in zip(targets, by_target, strict=True)])

    # Clusters follow the table's order, so that reading their cells walks through the table once.
    splits = np.array([target.dataset.splits.index(target.key.split) for target in targets])
    place = splits[source] * (positions.max() + 1) + positions
    cluster = _clusters(anchors[distinct])
    first_place = np.full(cluster.max() + 1, place.max())
    np.minimum.at(first_place, cluster, place)
    order = np.lexsort((place, anchors[distinct, 0], cluster, first_place[cluster]))

    weights = np.array(
        [max(1, IMAGE_WEIGHT * target.dataset.kinds(target.key.input).count("image")) for target in targets]
    )
    return Work(
        targets[0].tower,
        list(dict.fromkeys(views)),
        [(target.key.input, target.key.split) for target in targets],
        source[order],
        positions[order],
        digests[distinct][order],
        weights,
        cluster[order],
    )


def _anchors(target: Target, positions: np.ndarray) -> np.ndarray:
    """Two keys for what each row can share with others: its first and last image, or else its first text."""
    dataset = target.dataset
    name = target.key.input
    images = [column for column in dataset.inputs[name] if column in dataset.image_columns]
    columns = (images[0], images[-1]) if images else (dataset.inputs[name][0],) * 2
    digests = (dataset.cell_digests(column, target.key.split)[positions] for column in columns)
    return np.stack([digest.view(np.uint64)[::2] for digest in digests], axis=1)


def _clusters(anchors: np.ndarray) -> np.ndarray:
    """A number for each set of rows that are linked through shared anchors."""
    from scipy.sparse import coo_array, csgraph

    keys, nodes = np.unique(anchors, return_inverse=True)
    first, last = nodes.reshape(-1, 2).T
    links = coo_array((np.ones(len(first), bool), (first, last)), shape=(len(keys), len(keys)))
    return csgraph.connected_components(links, directed=False)[1][first]


def _window_starts(weights: np.ndarray, cluster: np.ndarray, size: float) -> np.ndarray:
    """Windows of about `size` end between clusters, unless one cluster alone overfills the largest window."""
    before = np.cumsum(weights) - weights
    opens = np.r_[True, cluster[1:] != cluster[:-1]]
    cluster_start = np.maximum.accumulate(np.where(opens, before, 0))
    return np.flatnonzero(
        np.r_[1, np.diff(cluster_start // size) + np.diff((before - cluster_start) // WINDOW).clip(0)]
    )
