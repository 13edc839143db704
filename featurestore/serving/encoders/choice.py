"""Which model, recipe and view a program means, and its rows as that model takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurestore.engine.backends import Machine, suited
from featurestore.engine.naming import Folders, model_settings, with_current_folders
from featurestore.engine.resident import Content
from featurestore.errors import InputError
from featurestore.models.presets import Preset, presets
from featurestore.models.prompts.template import columns_of
from featurestore.models.settings import ModelOptions, ModelSettings, resolve_settings
from featurestore.models.views import TOKENS, View, named_views
from featurestore.serving.rows import Kind, as_rows, content_of, named_cells, read_cell
from featurestore.store import Store, Version, parse_feature
from featurestore.store.features.current import default_view_of
from featurestore.util.names import slug

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


@dataclass(frozen=True)
class Choice:
    """One view of a model under a recipe. That of a stored feature also knows the input's columns."""

    settings: ModelSettings
    view: str
    columns: dict[str, Kind] | None = None

    @classmethod
    def of_model(
        cls,
        model: str | Path,
        view: str | None,
        options: ModelOptions,
        machine: Machine,
        store: Store | None = None,
        dataset: str | None = None,
    ) -> "Choice":
        """A preset, a hub id or a folder. With a store, what isn't among the options stays as the store has it."""
        if store:
            settings = model_settings(
                store, dataset or "none", model, options, None, machine.device, backend=machine.backend
            )
        else:
            preset = presets().get(str(model)) or Preset("", str(model))
            plain = resolve_settings(preset.name or Path(model).name, preset, None, options, machine.device)
            settings = suited(plain, None, options, machine.backend, machine.device)
        traits = settings.traits
        depth = max(tower.depth for tower in traits.towers.values())
        [view] = named_views([view or traits.default_view], traits.poolings_of("image"), depth)
        return cls(settings, view)

    @classmethod
    def of_feature(cls, store: Store, feature: str, dataset: str | None, weights: Folders) -> "Choice":
        """The recipe, view and columns of a stored feature."""
        name = parse_feature(feature)
        versions = store.show(name, dataset=dataset)
        return cls.of_version(store, versions[0].checked(), name.view or default_view_of(versions), weights)

    @classmethod
    def of_version(cls, store: Store, version: Version, view: str, weights: Folders) -> "Choice":
        key = version.key
        if version.imported:
            raise InputError(f"{key.feature} was imported, so no recipe can embed new rows. Name another feature.")
        settings = with_current_folders(store, ModelSettings.from_json(version.settings), weights)
        table = store.dataset(key.dataset, version.dataset_version)
        kinds = table.kinds(key.input)
        tower = str(settings.traits.tower_for(kinds))
        [view] = named_views([view], settings.traits.poolings_of(tower), settings.traits.towers[tower].depth)
        return cls(settings, view, dict(zip(table.columns(key.input), kinds, strict=True)))

    @property
    def views(self) -> dict[str, list[str]]:
        """The view, for each tower that may be asked for it."""
        traits = self.settings.traits
        if self.columns:
            return {str(traits.tower_for(list(self.columns.values()))): [self.view]}
        pooling, layer = View.parse(self.view)
        deep_enough = [name for name, tower in traits.towers.items() if (layer or 0) <= tower.depth]
        return {name: [self.view] for name in deep_enough if pooling in (*traits.poolings_of(name), TOKENS)}

    def read(self, rows: Any) -> tuple[str, list[Content]]:
        """The tower that takes these rows, and what it is shown of each. A row that it can't take is an error."""
        contents = []
        for number, row in enumerate(as_rows(rows, self.columns or ())):
            try:
                contents.append(self._content(row))
            except InputError as error:
                raise InputError(f"Row {number} can't be embedded: {error}. Repair it, or leave it out.") from None
        shapes = {tuple("text" if isinstance(cell, str) else "image" for cell in each) for each in contents}
        towers = {self.settings.traits.tower_for(kinds) for kinds in shapes} or {next(iter(self.views))}
        if len(towers) > 1 or not towers <= self.views.keys():
            takes = " or ".join(self.views)
            raise InputError(f"{self.settings.name} takes {takes} rows, one kind at a time. Give it only those.")
        return str(towers.pop()), contents

    def _content(self, row: Any) -> Content:
        if self.columns:
            cells = named_cells(row, self.columns)
            return content_of([read_cell(cells[name], name, kind) for name, kind in self.columns.items()])
        if not isinstance(row, Mapping):
            listed = row if isinstance(row, list | tuple) else [row]
            row = {"its cell" if len(listed) == 1 else f"cell {place}": cell for place, cell in enumerate(listed)}
        elif named := columns_of(self.settings.recipe.template):  # the prompt's columns come first, in its order
            others = {name: cell for name, cell in row.items() if slug(str(name)) not in named}
            row = named_cells(row, dict.fromkeys(named, "text")) | others
        if not row:
            raise InputError("it has no cell")
        return content_of([read_cell(cell, str(name), self._kind(cell)) for name, cell in row.items()])

    def _kind(self, cell: Any) -> Kind:
        """A string is a text, unless the model takes only images."""
        towers = self.settings.traits.towers.keys()
        if towers == {"image"} or not isinstance(cell, str | int | float | None):
            return "image"
        if towers != {"text"} and str(cell).lower().endswith(IMAGE_ENDINGS) and _is_file(str(cell)):
            raise InputError(f"the string {cell!r} would be read as a text, so give the image as a pathlib.Path")
        return "text"


def _is_file(name: str) -> bool:
    try:
        return Path(name).is_file()
    except OSError:  # a text that is too long for a name
        return False
