"""What an experiment's features ask of each model, checked before anything is computed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from featurestore.datasets import Dataset
from featurestore.engine.backends import Machine
from featurestore.engine.materialize import Materialized, materialize
from featurestore.engine.naming import model_settings
from featurestore.engine.targets import AskedViews, towers_by_input
from featurestore.errors import InputError
from featurestore.models.settings import ModelOptions
from featurestore.store import FeatureName, Store


@dataclass(frozen=True)
class Need:
    """The inputs and views of one model that an experiment reads."""

    name: str
    source: str
    inputs: list[str]
    views: list[str]
    options: dict[str, Any]  # fields of ModelOptions

    def check(self, store: Store, table: Dataset, machine: Machine) -> list[str]:
        """Refuse what the model can't give. Returns the views to store: its default one, and those named."""
        asked = ModelOptions(**self.options, trust_remote_code=machine.trust_remote_code)
        settings = model_settings(store, table.name, self.source, asked, self.name, machine.device)
        for tower in towers_by_input(table, settings, self.inputs).values():
            for view in self.views:
                [stored_as] = AskedViews([view]).of(settings.traits, tower)
                if view != stored_as:
                    raise InputError(f"The view {view!r} of {self.name} is called {stored_as!r}. Write that.")
        return [settings.traits.default_view, *self.views]

    def materialize(self, store: Store, table: Dataset, machine: Machine, views: list[str]) -> Materialized:
        return materialize(
            store,
            self.source,
            name=self.name,
            dataset=table.name,
            inputs={name: table.inputs[name] for name in self.inputs},
            views=views,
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
        views = list(dict.fromkeys(feature.view for feature in own if feature.view))
        found.append(Need(name, options.pop("source", name), inputs, views, options))
    return found
