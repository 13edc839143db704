"""What a run of vectors needs of a row: which columns, and which recipes embed them."""

from dataclasses import dataclass, field
from typing import Any

from featurestore.engine.naming import Folders, with_current_folders
from featurestore.errors import NotFoundError
from featurestore.evaluation.runs.run import Run
from featurestore.models.settings import ModelSettings
from featurestore.serving.models.vectors import Feature
from featurestore.serving.rows import Kind
from featurestore.store import Store
from featurestore.store.features.versions import published, version_reservations


@dataclass
class Needs:
    """Encoders are named after their models. Models that share a recipe are one encoder."""

    columns: dict[str, Kind] = field(default_factory=dict)
    features: list[Feature] = field(default_factory=list)
    settings: dict[str, ModelSettings] = field(default_factory=dict)  # by encoder
    views: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by encoder, and then by tower

    @classmethod
    def of(cls, store: Store, run: Run, table_columns: list[str], weights: Folders) -> "Needs":
        needs = cls()
        table = store.dataset(run.dataset, run.dataset_version)
        for entry in run.features:
            name = f"{entry['model']}:{entry['input']}"
            if not entry["fingerprint"]:
                needs.columns[name] = "vector"
                needs.features.append(Feature(name, [name], entry["width"]))
                continue
            encoder = needs._encoder(store, run, entry, weights)
            columns = list(table.columns(entry["input"]))
            kinds = table.kinds(entry["input"])
            tower = str(needs.settings[encoder].traits.tower_for(kinds))
            views = needs.views[encoder].setdefault(tower, [])
            if entry["view"] not in views:
                views.append(entry["view"])
            needs.columns.update(zip(columns, kinds, strict=True))
            needs.features.append(Feature(name, columns, entry["width"], encoder, tower, entry["view"]))
        for column in table_columns:
            needs.columns.setdefault(column, "value")
        return needs

    def _encoder(self, store: Store, run: Run, entry: dict[str, Any], weights: Folders) -> str:
        for name, settings in self.settings.items():
            if settings.recipe.fingerprint == entry["fingerprint"]:
                return name
        name = entry["model"]
        if name in self.settings:  # two versions of one model
            name = f"{name}-{entry['fingerprint'][:8]}"
        self.settings[name] = with_current_folders(store, feature_settings(store, run, entry), weights)
        self.views[name] = {}
        return name


def feature_settings(store: Store, run: Run, feature: dict[str, Any]) -> ModelSettings:
    """A feature's recipe, from any version that has it, since `gc` may have freed those that the run read."""
    for version in published(version_reservations(store.storage, f"{run.dataset}/{feature['model']}")):
        if version.fingerprint == feature["fingerprint"]:
            return ModelSettings.from_json(version.settings)
    name = f"{feature['model']}:{feature['input']}"
    raise NotFoundError(f"No version of {name} with the recipe of the run {run.id} is left. Fit the classifier again.")
