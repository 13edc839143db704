"""What is worth trying of a model: its inputs, layers and poolings, a task prompt, and windows for long texts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from featurestore.datasets import Dataset
from featurestore.engine.naming import save_variant
from featurestore.engine.rows.inputs import with_inputs
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.models.traits import Traits
from featurestore.models.views import LAYER_POOLINGS, POOLINGS, named_views
from featurestore.store import FeatureName, Store
from featurestore.workflows.auto.sources import usual_view, view_cost
from featurestore.workflows.compare import ALL_COLUMNS

EARLY_LAYERS = (1, 2)
DEPTHS = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)  # of the other layers that are tried, as shares
LATE_DEPTHS = (1 / 2, 3 / 4, 1)
LISTED_CLASSES = 12


@dataclass(frozen=True, eq=False)
class Variant:
    """A model under one recipe, with the views that are wanted of each input."""

    model: str | Path  # as `materialize` takes it
    settings: ModelSettings
    inputs: Mapping[str, tuple[str, ...]]
    views: Mapping[str, Sequence[str]]

    @property
    def features(self) -> list[FeatureName]:
        return [FeatureName(self.settings.name, name, view) for name, views in self.views.items() for view in views]

    def only(self, features: Collection[FeatureName]) -> "Variant":
        """With just those of some features that are its own, in their order."""
        views: dict[str, list[str]] = {}
        for feature in features:
            if feature.model == self.settings.name:
                views.setdefault(feature.input, []).append(str(feature.view))
        return replace(self, views=views)

    def kinds(self, dataset: Dataset, name: str) -> list[str]:
        return [dataset.roles.kind(column) for column in self.inputs[name]]

    def cost(self, dataset: Dataset) -> float:
        """The work of its views for one row. An input's deepest view brings the others for nothing."""
        traits = self.settings.traits
        deepest = [
            max(view_cost(traits, self.kinds(dataset, name), view) for view in views)
            for name, views in self.views.items()
        ]
        return sum(deepest)

    def usual(self, name: str) -> FeatureName:
        """An input under the view that the model was trained to give."""
        traits = self.settings.traits
        return FeatureName(self.settings.name, name, usual_view(traits.poolings, traits.default_view))


def as_it_is(model: str | Path, settings: ModelSettings, dataset: Dataset, columns: Sequence[str]) -> Variant:
    """A model under its own recipe: each column and each joint input, at layers spread over its depth."""
    inputs = model_inputs(settings, dataset, columns)
    variant = Variant(model, settings, inputs, {})
    traits = settings.traits
    views = {name: _views(traits, variant.kinds(dataset, name), POOLINGS, DEPTHS, EARLY_LAYERS) for name in inputs}
    return replace(variant, views=views)


def unsearched(variant: Variant, dataset: Dataset) -> Variant:
    """The few views of single columns that are embedded where no label may guide a search."""
    traits = variant.settings.traits
    views = {}
    for name in narrowest(variant.inputs):
        spread = _views(traits, variant.kinds(dataset, name), ["mean"], LATE_DEPTHS, EARLY_LAYERS[:1])
        views[name] = list(dict.fromkeys([str(variant.usual(name).view), *spread]))
    return replace(variant, views=views)


def prompted(store: Store, variant: Variant, dataset: Dataset, classes: Sequence[str]) -> Iterator[Variant]:
    """A generative model, asked for the label of its fullest input, with its state at the last token."""
    settings = variant.settings
    template = settings.recipe.template
    if not settings.traits.generative or "{text}" not in template or "last" not in settings.traits.poolings:
        return
    name = max(variant.inputs, key=lambda each: len(variant.inputs[each]))
    prompt = template.replace("{text}", _question(dataset, classes, variant.inputs[name]))
    suffix = f"prompt-{xxh3_64_hexdigest(prompt.encode())[:6]}"
    asked = save_variant(store, dataset.name, settings, suffix, ModelOptions(prompt=prompt))
    views = _views(settings.traits, variant.kinds(dataset, name), ["last"], LATE_DEPTHS)
    yield Variant(asked.name, asked, variant.inputs, {name: views})


def in_windows(store: Store, variant: Variant, dataset: Dataset, names: Sequence[str]) -> Variant:
    """The same model with the long texts of some inputs in windows."""
    settings = save_variant(store, dataset.name, variant.settings, "windows", ModelOptions(long="windows"))
    views = {name: [view for view in variant.views[name] if not view.startswith(("cls", "last"))] for name in names}
    return Variant(settings.name, settings, variant.inputs, {name: each for name, each in views.items() if each})


def model_inputs(settings: ModelSettings, dataset: Dataset, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The inputs of these columns that a model takes. If none shows several, one that shows all is added."""
    extended, named = with_inputs(dataset, (), settings)
    if named:  # by a prompt
        return {name: extended.columns(name) for name in named}

    def takes(parts: Sequence[str]) -> bool:
        return bool(settings.traits.tower_for([dataset.roles.kind(part) for part in parts]))

    inputs = {name: parts for name, parts in dataset.inputs.items() if set(parts) <= set(columns) and takes(parts)}
    if not inputs:
        towers = " or ".join(settings.traits.towers)
        raise InputError(f"{settings.name} takes {towers}, and {dataset.name!r} has no such column. Leave it out.")
    everything = tuple(sorted((column for column in columns if takes([column])), key=dataset.roles.kind))
    if len(everything) > 1 and takes(everything) and all(len(parts) == 1 for parts in inputs.values()):
        inputs[ALL_COLUMNS] = everything
    return inputs


def useful_poolings(traits: Traits, tower: str) -> list[str]:
    """Those that can see the whole row. A generative model's first token sees only itself."""
    return [pooling for pooling in traits.poolings_of(tower) if pooling != "cls" or not traits.generative]


def narrowest(inputs: Mapping[str, Sequence[str]]) -> list[str]:
    """The inputs with the fewest columns."""
    fewest = min(map(len, inputs.values()))
    return [name for name, parts in inputs.items() if len(parts) == fewest]


def _views(
    traits: Traits, kinds: Sequence[str], poolings: Sequence[str], shares: Sequence[float], early: Sequence[int] = ()
) -> list[str]:
    """Those of some poolings that are useful, at the output and at layers."""
    tower = str(traits.tower_for(kinds))
    depth = traits.towers[tower].depth
    layers = sorted({layer for layer in (*early, *(round(share * depth) for share in shares)) if 0 < layer <= depth})
    offered = [pooling for pooling in useful_poolings(traits, tower) if pooling in poolings]
    layered = [f"{pooling}-l{layer}" for pooling in offered if pooling in LAYER_POOLINGS for layer in layers]
    return named_views([*offered, *layered], offered, depth)


def _question(dataset: Dataset, classes: Sequence[str], columns: Sequence[str]) -> str:
    """It comes before the row, where all rows share its computation, and only a word or two follow."""
    subject = " and the ".join(column.replace("_", " ") for column in columns)
    if dataset.task == "regression":
        return f"Rate the {subject} below.\n\n{{text}}\n\nRating:"
    plain = [name.translate({ord("{"): "(", ord("}"): ")"}) for name in classes]
    choices = f" as {' or '.join(plain)}" if len(plain) <= LISTED_CLASSES else ""
    return f"Classify the {subject} below{choices}.\n\n{{text}}\n\nCategory:"
