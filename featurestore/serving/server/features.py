"""A store as the server reads it: vectors by id, and search. Each request finds the versions that are current."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from featurestore.engine.backends import Machine
from featurestore.engine.naming import with_current_folders
from featurestore.engine.resident import Content, ResidentEncoder
from featurestore.engine.rows.windows import as_image
from featurestore.errors import FstoreError, InputError, NotFoundError, suggest
from featurestore.models.settings import ModelSettings
from featurestore.retrieval.nearest import RowName, nearest_in, row_queries
from featurestore.retrieval.search import SHARED_VIEWS, default_metric, view_for, with_cells
from featurestore.serving.models.model import Placement
from featurestore.serving.rows import read_cell
from featurestore.serving.server import messages
from featurestore.serving.server.messages import Refusal, SearchRequest
from featurestore.store import FeatureInfo, Features, Selection, Store
from featurestore.store.io.publishing import again_if_removed
from featurestore.util.arrays.tokens import is_token_view

log = logging.getLogger(__name__)


class Query(NamedTuple):
    """A search whose rows have been found. A text or an image has yet to be embedded."""

    rows: Selection
    vector: np.ndarray | None = None
    own: Sequence[RowName] = ()
    encoder: ResidentEncoder | None = None
    tower: str = ""
    content: Content = ()


class ServedStore:
    """Keeps the encoders of `models` loaded. With none named, those of every model below the 7B class."""

    def __init__(self, store: Store, models: Sequence[str], placement: Placement) -> None:
        self.store = store
        self._models = models
        self._machine = Machine(None, placement.device, placement.trust_remote_code)
        self._encoders: dict[str, ResidentEncoder] = {}  # by fingerprint
        self._not_loaded: dict[str, str] = {}  # why, by fingerprint
        self._features: list[FeatureInfo] = []
        if not store.datasets():
            raise NotFoundError(f"The store {store.location} has no dataset. Name a package, or another --store.")
        embedded = {info.model for info in store.features() if info.newest.fingerprint}
        if unknown := [name for name in models if name not in embedded]:
            raise NotFoundError(f"The store has no model {unknown[0]!r}. {suggest(unknown[0], sorted(embedded))}")
        self.refresh(strict=bool(models))

    def refresh(self, strict: bool = False) -> None:
        """Load the recipes and views that have been published since, and drop those that are no longer current."""
        features = [info for info in self.store.features() if info.newest.fingerprint]
        by_recipe = defaultdict(list)
        for info in features:
            by_recipe[str(info.newest.fingerprint)].append(info)
        encoders = {}
        for fingerprint, members in by_recipe.items():
            try:
                if fingerprint not in self._not_loaded:
                    encoders[fingerprint] = self._encoder(fingerprint, members)
            except FstoreError as error:
                if strict and any(info.model in self._models for info in members):
                    raise
                self._not_loaded[fingerprint] = str(error)
                log.info("%s It can be searched by id or vector.", error)
        self._encoders = encoders
        self._features = features

    def text_features(self) -> Iterator[tuple[FeatureInfo, ResidentEncoder, str]]:
        """The features of one text whose encoders are loaded, each with its encoder and tower."""
        for info in self._features:
            encoder = self._encoders.get(str(info.newest.fingerprint))
            if encoder and self._kinds(info) == ("text",):
                yield info, encoder, "joint" if "joint" in encoder.views else "text"

    @again_if_removed
    def vectors(self, feature: str, ids: list[str], split: str | None, dataset: str | None) -> messages.VectorsReply:
        rows = self.store.read(self.store.feature_name(feature, dataset), split, dataset, ids)
        return messages.VectorsReply(**_versions(rows), ids=rows.ids.tolist(), vectors=rows.vectors.tolist())

    def query(self, request: SearchRequest) -> Query:
        content_given = request.text is not None or request.image is not None
        if [request.id is not None, request.vector is not None, content_given].count(True) != 1:
            raise InputError("Give one query: `id`, `vector`, or else `text`, `image` or both.")
        name = self.store.feature_name(request.feature, request.dataset)
        rows = self.store.resolve(name, request.split, request.dataset)
        if request.id is not None:
            is_same = request.id_split == request.split
            among = rows if is_same else self.store.resolve(name, request.id_split, rows.dataset)
            vectors, own = row_queries(among, [request.id])
            return Query(rows, vectors[0], own)
        if request.vector is not None:
            return Query(rows, read_cell(request.vector, "The query", "vector"))
        cells: dict[str, Any] = {}
        if request.image is not None:
            cells["image"] = as_image(messages.image_bytes(request.image, "The query's image"))
        if request.text is not None:
            cells["text"] = read_cell(request.text, "The query's text", "text")
        if (view := view_for(rows, list(cells), name.view)) != rows.view:
            rows = self.store.resolve(name._replace(view=view), request.split, request.dataset)
        tower = str(ModelSettings.from_json(rows.version.settings).traits.tower_for(list(cells)))
        order = dict.fromkeys([*rows.dataset.kinds(name.input), *cells])  # that of the stored rows' own cells
        content = tuple(cells[kind] for kind in order if kind in cells)
        return Query(rows, encoder=self._loaded(rows, tower), tower=tower, content=content)

    def search(self, request: SearchRequest, query: Query, vector: np.ndarray) -> messages.SearchReply:
        rows = query.rows
        metric = request.metric or default_metric(rows.view)
        where: Any = request.where
        [near] = nearest_in(rows, vector[None], request.k, metric, query.own, where, request.exact)
        [found] = with_cells([near])
        hits = [messages.Hit(hit.id, hit.split, hit.label, hit.distance, hit.cells) for hit in found]
        return messages.SearchReply(
            **_versions(rows), metric=metric, hits=hits, approximate=near.recall is not None, recall=near.recall
        )

    def _loaded(self, rows: Selection, tower: str) -> ResidentEncoder:
        fingerprint = str(rows.version.fingerprint)
        encoder = self._encoders.get(fingerprint)
        if encoder and rows.view in encoder.views.get(tower, ()):
            return encoder
        if reason := self._not_loaded.get(fingerprint):
            raise InputError(f"{reason} Search by `id` or `vector`.")
        raise Refusal(
            503, "This version's recipe is not loaded. A new one soon is; an old one never. Try again.", "not_loaded"
        )

    def _encoder(self, fingerprint: str, features: list[FeatureInfo]) -> ResidentEncoder:
        settings = ModelSettings.from_json(features[0].newest.settings)
        if self._models and not any(info.model in self._models for info in features):
            raise InputError(f"{settings.name} is not loaded, since --model doesn't name it.")
        views = self._views(settings, features)
        loaded = self._encoders.get(fingerprint)
        if loaded and all(set(names) <= set(loaded.views.get(tower, ())) for tower, names in views.items()):
            return loaded
        from featurestore.models.precision import is_large
        from featurestore.serving.encoders.engine import EngineEncoder

        if not self._models and any(map(is_large, settings.traits.towers.values())):
            raise InputError(f"{settings.name} is large, so it is loaded only with --model {settings.name!r}.")
        log.info("Loading %s.", settings.name)
        return EngineEncoder(with_current_folders(self.store, settings, ()), views, self._machine)

    def _views(self, settings: ModelSettings, features: list[FeatureInfo]) -> dict[str, list[str]]:
        """Each tower's stored views, and those in which its queries meet another tower's rows."""
        views: dict[str, set[str]] = defaultdict(set)
        for info in features:
            pooled = [view for view in info.views if not is_token_view(view)]
            views[str(settings.traits.tower_for(self._kinds(info)))].update(pooled)
            for tower in settings.traits.towers:
                views[tower].update(view for view in pooled if view in SHARED_VIEWS)
        return {tower: sorted(names) for tower, names in views.items() if names}

    def _kinds(self, info: FeatureInfo) -> tuple[str, ...]:
        return self.store.dataset(info.dataset, info.newest.dataset_version).kinds(info.input)


def _versions(rows: Selection | Features) -> dict[str, Any]:
    return {
        "feature": f"{rows.version.key.feature}:{rows.view}",
        "dataset": rows.dataset.name,
        "dataset_version": rows.dataset.version,
        "version": {version.key.split: version.number for version in rows.versions},
    }
