"""What an experiment's features ask of each model, checked before anything is computed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.materialize import Materialized, Pooling, materialize
from featurestore.engine.naming import model_settings
from featurestore.engine.targets import towers_by_input
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions
from featurestore.models.views import View, views_for
from featurestore.store import FeatureName, Store


@dataclass(frozen=True)
class Need:
    """The inputs and views of one model that an experiment reads."""

    name: str
    source: str
    inputs: list[str]
    views: list[View]
    options: dict[str, Any]  # fields of ModelOptions

    def check(self, store: Store, table: Dataset, machine: Machine) -> None:
        asked = ModelOptions(**self.options, trust_remote_code=machine.trust_remote_code)
        settings = model_settings(store, table.name, self.source, asked, self.name, machine.device)
        for tower in towers_by_input(table, settings, self.inputs).values():
            for view in self.views:
                layers = [] if view.layer is None else [view.layer]
                stored_as = views_for(
                    [view.pooling], layers, settings.traits.poolings_of(tower), settings.traits.towers[tower].depth
                )
                if str(view) not in stored_as:
                    raise InputError(f"The view {str(view)!r} of {self.name} is called {stored_as[0]!r}. Write that.")

    def materialize(self, store: Store, table: Dataset, machine: Machine) -> Materialized:
        layers = {view.layer for view in self.views}
        return materialize(
            store,
            self.source,
            name=self.name,
            dataset=table.name,
            inputs={name: table.inputs[name] for name in self.inputs},
            pooling=[cast(Pooling, view.pooling) for view in self.views],
            layers=sorted(-1 if layer is None else layer for layer in layers) if layers - {None} else (),
            device=machine.device,
            trust_remote_code=machine.trust_remote_code,
            **self.options,
        )


def needs(features: Iterable[FeatureName], models: dict[str, dict[str, Any]], precision: str | None) -> list[Need]:
    """Gather features by model, so that each is loaded once. `precision` is for those that name none of their own."""
    by_model = defaultdict(list)
    for feature in features:
        by_model[feature.model].append(feature)
    found = []
    for name, own in by_model.items():
        options = {"precision": precision, **models.get(name, {})}
        inputs = list(dict.fromkeys(feature.input for feature in own))
        views = list(dict.fromkeys(_view(feature.view) for feature in own if feature.view))
        found.append(Need(name, options.pop("source", name), inputs, views, options))
    return found


def _view(name: str) -> View:
    try:
        return View.parse(name)
    except ValueError:
        raise InputError(f"{name!r} is not a view. Write one such as cls, projected or mean-l12.") from None
