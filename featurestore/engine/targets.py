"""What a run must end with: one version for each input and split, and whether the store has it already."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from featurestore.datasets import Contents, Dataset
from featurestore.errors import InputError, suggest
from featurestore.models.settings import ModelSettings
from featurestore.models.traits import Traits
from featurestore.models.views import Layer, named_views, views_for
from featurestore.store import Key, Store, Version
from featurestore.store.features.faults import zero_rows
from featurestore.util.arrays.tokens import is_token_view

Pooling = Literal["mean", "cls", "last", "patches", "projected", "sentence"]

SHAPES = {"text": "text", "image": "one image"}


class AskedViews(NamedTuple):
    """The views that a user asks for: exactly those in `names`, or else poolings and layers beside the default one."""

    names: Sequence[str] = ()
    poolings: Sequence[str] = ()
    layers: Sequence[Layer] = ()

    def of(self, traits: Traits, tower: str) -> list[str]:
        """Their names, for one of a model's towers."""
        depth = traits.towers[tower].depth
        offered = traits.poolings_of(tower)
        if not self.names:
            poolings = self.poolings
            if tower == "text" and "patches" in traits.poolings_of("image"):
                poolings = [pooling for pooling in poolings if pooling != "patches"]  # it is meant for the images
            return [traits.default_view, *views_for(poolings, self.layers, offered, depth)]
        if self.poolings or self.layers:
            raise InputError("--view names exactly the views to store. Leave out --pooling and --layer, or --view.")
        return named_views(self.names, offered, depth)


@dataclass
class Target:
    """One input on one split, with the views that it must have."""

    key: Key
    dataset: Dataset
    tower: str
    views: list[str]
    version: Version | None  # one that already holds all of it
    default_view: str = ""  # of the version to publish
    previous: Version | None = None  # the newest, whose place that one takes
    without_file: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # positions that lack an image for now

    @cached_property
    def contents(self) -> Contents:
        return self.dataset.contents(self.key.input, self.key.split)

    def keep(self, kept: np.ndarray) -> None:
        """Narrow the contents to the rows where `kept` is true."""
        rows = {name: getattr(self.contents, name)[kept] for name in ("ids", "positions", "digests")}
        self.contents = replace(self.contents, **rows)


def listed(given: Any) -> list[Any]:
    """An option that takes one value or several, as a list without repeats."""
    return list(dict.fromkeys([given] if isinstance(given, str | int) else given))


def find_targets(
    store: Store,
    dataset: Dataset,
    settings: ModelSettings,
    towers: dict[str, str],
    splits: Sequence[str],
    asked_views: AskedViews,
) -> list[Target]:
    """A target for each input and split. It compares digests only, and reads no rows and no vectors."""
    traits = settings.traits
    targets = []
    for name, tower in towers.items():
        asked = asked_views.of(traits, tower)
        keys = {split: Key(dataset.name, settings.name, name, split) for split in dataset.splits}
        latest = {split: version for split, key in keys.items() if (version := store.latest(key))}
        for split in splits:
            version = latest.get(split)
            # A split keeps its own views, and a new one gets those of its siblings.
            sources = [version] if version and version.views else latest.values()
            kept = [view for source in sources if source.fingerprint for view in source.views]
            views = list(dict.fromkeys(asked + kept))
            done = version and _holds(version, settings, dataset.signature(name, split), views)
            # Without the model's own default, a read goes on taking the view that it took before. Tokens come last.
            defaults = [traits.default_view, *(source.default_view for source in sources)]
            default_view = min((view for view in [*defaults, *views] if view in views), key=is_token_view)
            targets.append(Target(keys[split], dataset, tower, views, version if done else None, default_view, version))
    return targets


def _holds(version: Version, settings: ModelSettings, signature: str, views: list[str]) -> bool:
    same = (version.fingerprint, version.signature) == (settings.recipe.fingerprint, signature)
    return same and not version.damaged and set(views) <= set(version.views) and not len(zero_rows(version))


def towers_by_input(dataset: Dataset, settings: ModelSettings, inputs: Sequence[str]) -> dict[str, str]:
    """The inputs to embed, each with the tower that takes it."""
    taken = {name: tower for name in dataset.inputs if (tower := settings.traits.tower_for(dataset.kinds(name)))}
    takes = " or ".join(SHAPES.get(tower, tower) for tower in settings.traits.towers)
    for name in inputs:
        if name not in dataset.inputs:
            raise InputError(f"Dataset {dataset.name!r} has no input {name!r}. {suggest(name, dataset.inputs)}")
        if name not in taken:
            shown = " and ".join(dataset.kinds(name))
            raise InputError(f"{settings.name} takes {takes}, but {name!r} is {shown}. {suggest('', taken)}")
    if not taken:
        raise InputError(f"{settings.name} takes {takes}, and {dataset.name!r} has no such input. Try another model.")
    return {name: taken[name] for name in inputs or [name for name in settings.inputs if name in taken] or taken}
