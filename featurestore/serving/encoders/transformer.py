"""`featurestore.EmbeddingTransformer`: an encoder as a step of a scikit-learn pipeline."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from xxhash import xxh3_128_hexdigest

from featurestore.engine.backends import Backend, Machine
from featurestore.engine.resident import Content, Outcome, vectors_of, windows_of
from featurestore.engine.rows.windows import Window
from featurestore.engine.stored_recipe import unpublished
from featurestore.errors import InputError
from featurestore.models.recipe import Long, Precision
from featurestore.models.settings import ModelOptions, ModelSettings
from featurestore.serving.encoders.choice import Choice
from featurestore.serving.encoders.engine import EngineEncoder
from featurestore.serving.rows import MissingColumnError, as_rows, named_cells
from featurestore.store import PartWriter, Store
from featurestore.store import open as open_store
from featurestore.util.arrays.tokens import is_token_view
from featurestore.util.cache import cache_folder

KEPT_MODELS = 4


class EmbeddingTransformer(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer from texts or images to vectors. It learns nothing, so it can't leak between folds.

    It takes rows as `Encoder.encode` does. Its clones share one loaded model, and a pickle of it holds no weights.

    Args:
        model: A preset, a hub id or a folder. With a store, also a stored feature such as `"minilm:text"`.
        store: Where vectors are looked up by content, and new ones are kept as unpublished parts. Each content is
            then embedded once, across folds, processes and days. The model's recipe is the store's, if it has one.
        dataset: Its name, if the store has several.
        view: Such as `"mean"`, `"projected"` or `"cls-l3"`. By default, the model's own.
        prompt: A template such as `"query: {text}"`, or `"chat"` for the model's chat format.
        precision: What the model computes in.
        max_tokens: Longer texts are truncated to this.
        long: `"windows"` embeds a longer text in overlapping windows, and pools them.
        weights: A folder to take the model's files from.
        revision: A hub model's branch, tag or commit.
        trust_remote_code: Whether to run the code that a checkpoint brings with it.
        backend: By default, the fastest that is ready.
        device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, the best one here.

    Example:
        ```python
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline

        pipeline = make_pipeline(featurestore.EmbeddingTransformer("minilm", store="store"), LogisticRegression())
        pipeline.fit(["a flooded motorway", "a dry river bed"], ["wet", "dry"])
        print(pipeline.predict(["a flooded street"]))
        ```
    """

    def __init__(
        self,
        model: str | Path,
        *,
        store: Store | str | Path | None = None,
        dataset: str | None = None,
        view: str | None = None,
        prompt: str | None = None,
        precision: Precision | None = None,
        max_tokens: int | None = None,
        long: Long | None = None,
        weights: str | Path | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        backend: Backend | None = None,
        device: str | None = None,
    ) -> None:
        self.model = model
        self.store = store
        self.dataset = dataset
        self.view = view
        self.prompt = prompt
        self.precision = precision
        self.max_tokens = max_tokens
        self.long = long
        self.weights = weights
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        self.backend = backend
        self.device = device

    def fit(self, X: Any, y: Any = None) -> "EmbeddingTransformer":
        """Pin the model's recipe and the rows' columns, so that later calls compute the same features.

        It loads no weights.
        """
        self.choice_ = self._choice()
        if is_token_view(self.choice_.view):
            raise InputError("A pipeline takes one vector for each row. Give --view a pooled one, such as 'mean'.")
        rows = as_rows(X, self.choice_.columns or ())
        self.tower_, _ = self.choice_.read(rows)
        self.columns_ = list(self.choice_.columns or _shared_columns(rows))
        self.most_cells_ = max((len(row) for row in rows if isinstance(row, Mapping | list | tuple)), default=1)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """A float32 matrix with a vector for each row."""
        check_is_fitted(self)
        tower, contents = self.choice_.read(self._as_fitted(X))
        if not contents:
            raise InputError("There is no row to transform. Give one or more.")
        if tower != self.tower_:
            raise InputError(f"It was fitted on {self.tower_} rows, and these are {tower} rows. Give the same kind.")
        if self.store is None:
            outcomes = self._encoder().embed(tower, contents)
        else:
            outcomes = self._through_store(open_store(self.store), contents)
        vectors = vectors_of(outcomes, self.choice_.view)
        self._width = vectors.shape[1]
        return vectors

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the output's columns, such as `minilm_0`."""
        check_is_fitted(self)
        width = getattr(self, "_width", None) or self._encoder().width(self.tower_, self.choice_.view)
        return np.array([f"{self.choice_.settings.name}_{place}" for place in range(width)], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _as_fitted(self, given: Any) -> list[Any]:
        """Rows with the columns that it was fitted on, in their order. A model is shown every cell of a row."""
        rows = as_rows(given, self.columns_)
        if not self.columns_:
            if any(isinstance(row, Mapping) and len(row) > self.most_cells_ for row in rows):
                raise InputError("These rows have more columns than it was fitted on. Give only the fitted ones.")
            return rows
        try:
            return [named_cells(row, dict.fromkeys(self.columns_, "text")) for row in rows]
        except MissingColumnError as error:
            raise InputError(f"A row is unlike those that it was fitted on: {error}. Give the same columns.") from None

    def _machine(self) -> Machine:
        return Machine(self.backend, self.device, self.trust_remote_code)

    def _choice(self) -> Choice:
        store = None if self.store is None else open_store(self.store)
        options = ModelOptions(None, self.revision, self.precision, self.prompt, self.max_tokens, long=self.long)
        if ":" not in str(self.model) or Path(self.model).is_dir():
            options = replace(options, weights=self.weights, trust_remote_code=self.trust_remote_code)
            return Choice.of_model(self.model, self.view, options, self._machine(), store, self.dataset)
        if store is None:
            raise InputError(f"{self.model} names a stored feature. Say where it is with --store.")
        if self.view or options != ModelOptions():
            raise InputError(f"The feature {self.model} has its own recipe and view. To change those, name its model.")
        return Choice.of_feature(store, str(self.model), self.dataset, self.weights or ())

    def _encoder(self) -> EngineEncoder:
        settings = json.dumps(self.choice_.settings.to_json(), sort_keys=True)
        return _shared_encoder(settings, self.tower_, self.choice_.view, self._machine())

    def _through_store(self, store: Store, contents: Sequence[Content]) -> list[Outcome]:
        """Embed the contents that the store lacks, and then read them all."""
        view = self.choice_.view
        fingerprint = self.choice_.settings.recipe.fingerprint
        digests = Window.of(contents).digests
        with unpublished(store, fingerprint) as (reusable, open_writer):
            # Folds that run side by side take turns here, so that the later ones find the earlier ones' vectors.
            with FileLock(cache_folder("locks") / xxh3_128_hexdigest(f"{store.location} {fingerprint}".encode())):
                if missing := np.flatnonzero(reusable.missing(digests, [view])).tolist():
                    self._compute(list(dict.fromkeys(contents[place] for place in missing)), open_writer)
            unreadable = reusable.unreadable(digests, view)
            vectors, _ = reusable.read(digests, [view])
        return [unreadable.get(place) or {view: vector} for place, vector in enumerate(vectors[view])]

    def _compute(self, contents: Sequence[Content], open_writer: Callable[[ExitStack], PartWriter]) -> None:
        windows = map(Window.of, windows_of(contents))
        results = self._encoder().engine.embed(windows, [self.choice_.view], len(contents))
        with closing(results), ExitStack() as stack:
            writer = open_writer(stack)
            for encoded in results:
                encoded.write(writer)


def _shared_columns(rows: Sequence[Any]) -> list[str]:
    """The rows' columns, if every row names the same ones."""
    if rows and all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        return list(rows[0])
    return []


@lru_cache(KEPT_MODELS)
def _shared_encoder(settings: str, tower: str, view: str, machine: Machine) -> EngineEncoder:
    """Each fold and each candidate of a search is a clone, and must not load the model again."""
    return EngineEncoder(ModelSettings.from_json(json.loads(settings)), {tower: [view]}, machine)
