"""What a server has loaded. Only `refresh` loads anything, and no request calls that."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from featurestore.engine.resident import Content, Outcome, ResidentEncoder
from featurestore.errors import InputError, NotFoundError, suggest
from featurestore.serving.load import load_model, package_folder
from featurestore.serving.models.model import Placement, ResidentModel
from featurestore.serving.models.vectors import VectorModel
from featurestore.serving.packages.manifest import MANIFEST
from featurestore.serving.packages.reading import load_package
from featurestore.util.arrays.tokens import is_token_view

if TYPE_CHECKING:
    from featurestore.serving.server.features import ServedStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tower:
    """One tower of a loaded encoder. Equal ones are one kind of work, and so share batches."""

    encoder: ResidentEncoder
    name: str

    def __call__(self, contents: list[Content]) -> list[Outcome]:
        return self.encoder.embed(self.name, contents)


class TextFeature(NamedTuple):
    """What /v1/embeddings can compute."""

    tower: Tower
    view: str
    version: str


class Catalog:
    def __init__(self, sources: Sequence[Any], store: "ServedStore | None", placement: Placement) -> None:
        self.store = store
        self.created = int(time.time())
        self.models: dict[str, ResidentModel] = {}
        self._placement = placement
        self._watched: dict[str, tuple[Path, Any]] = {}  # by model: its folder, and the stamp that was last tried
        for source in sources:
            folder = package_folder(source)
            stamp = folder and _stamp(folder)
            model = load_model(source, store.store if store else None, placement)
            if model.name in self.models:
                raise InputError(f"Two models would be served as {model.name!r}. Rename the folder of one.")
            self.models[model.name] = model
            if folder:
                self._watched[model.name] = (folder.absolute(), stamp)
        self._text_features = self._find_text_features()

    def refresh(self) -> None:
        """Load the packages that have been replaced, and the store's new recipes. The old serve meanwhile."""
        for name, (folder, tried) in self._watched.items():
            if (stamp := _stamp(folder)) not in (None, tried):
                self._watched[name] = (folder, stamp)
                _or_warn(partial(self._reload, name, folder))
        if self.store:
            _or_warn(self.store.refresh)
        self._text_features = self._find_text_features()

    def model(self, name: str | None) -> ResidentModel:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if name in self.models:
            return self.models[name]
        if not self.models:
            raise NotFoundError("This server has no package. Start it as `fstore serve FOLDER`.")
        if name is None:
            raise InputError(f"Give the request a `model`. {suggest('', self.models)}")
        raise NotFoundError(f"There is no model {name[:200]!r} here. {suggest(name[:200], self.models)}")

    def text_features(self) -> dict[str, TextFeature]:
        """By their full names, as OWNER/MODEL:INPUT:VIEW. The owner is a package or a dataset."""
        return {name: feature for name, feature, _ in self._text_features}

    def text_feature(self, name: str | None) -> TextFeature:
        """The one of this name. The owner, the view and the input may be left out while it is clear which is meant."""
        found = {
            full: feature for full, feature, short in self._text_features if name is None or name in (full, *short)
        }
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        if found:
            raise InputError(f"Several encoders could be meant. {suggest('', found)}")
        known = suggest("", self.text_features())
        raise NotFoundError(f"No text encoder {(name or '')[:200]!r} is loaded. {known}".strip())

    def _reload(self, name: str, folder: Path) -> None:
        model = load_package(folder, self._placement)
        self.models[name] = model
        log.info("Serving %s at version %s.", name, model.version)

    def _find_text_features(self) -> list[tuple[str, TextFeature, list[str]]]:
        found = []
        for owner, name, feature, is_default in self._each_text_feature():
            model = name.partition(":")[0]
            short = [f"{name}:{feature.view}", *([owner, f"{owner}/{name}", name, model] if is_default else [])]
            found.append((f"{owner}/{name}:{feature.view}", feature, short))
        return found

    def _each_text_feature(self) -> Iterator[tuple[str, str, TextFeature, bool]]:
        """Each with its owner, its name, and whether its view is meant where none is named."""
        for owner, model in self.models.items():
            if not isinstance(model, VectorModel):
                continue
            for each in model.features:
                kinds = [model.columns[column] for column in each.columns]
                if each.encoder and kinds == ["text"] and not is_token_view(each.view):
                    tower = Tower(model.encoders[each.encoder], each.tower)
                    yield owner, each.name, TextFeature(tower, each.view, model.version), True
        for info, encoder, tower_name in self.store.text_features() if self.store else ():
            for view in encoder.views[tower_name]:
                if view in info.views:
                    feature = TextFeature(Tower(encoder, tower_name), view, str(info.newest.fingerprint))
                    yield info.dataset, info.name, feature, view == info.default_view


def _stamp(folder: Path) -> Any:
    """What changes when a package is replaced, or while its files are still being copied in."""
    try:
        statuses = [file.stat() for file in sorted(folder.rglob("*")) if file.is_file()]
        return (folder / MANIFEST).stat().st_ino, [(each.st_size, each.st_mtime_ns) for each in statuses]
    except OSError:
        return None


def _or_warn(load: Any) -> None:
    try:
        load()
    except Exception as error:  # whatever is wrong with the new, the old must go on serving
        log.warning("Still serving what was loaded before: %s", error)
