"""`featurestore.Encoder`: a model that stays loaded, and embeds what a program hands it."""

from pathlib import Path
from typing import Any

import numpy as np

from featurestore.engine.backends import Backend, Machine
from featurestore.engine.naming import Folders
from featurestore.engine.resident import vectors_of
from featurestore.models.recipe import Long, Precision
from featurestore.models.settings import ModelOptions
from featurestore.serving.encoders.choice import Choice
from featurestore.serving.encoders.engine import EngineEncoder
from featurestore.serving.rows import is_one_row
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.tokens import is_token_view


class Encoder:
    """A model that stays loaded, and embeds texts, images and rows of several cells. Threads may share it.

    It computes what `materialize` would store, and writes to no store.

    Args:
        model: A preset, a hub id or a folder.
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

    Attributes:
        view: The view that it gives.
        recipe: All else that decides its vectors.

    Example:
        ```python
        encoder = featurestore.Encoder("minilm")
        print(encoder.encode(["a flooded motorway", "a dry river bed"]).shape)
        ```
    """

    @public
    def __init__(
        self,
        model: str | Path,
        *,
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
        options = ModelOptions(weights, revision, precision, prompt, max_tokens, trust_remote_code, long=long)
        machine = Machine(backend, device, trust_remote_code)
        self._load(Choice.of_model(model, view, options, machine), machine)

    @classmethod
    @public
    def from_feature(
        cls,
        store: Store | str | Path,
        feature: str,
        *,
        dataset: str | None = None,
        weights: Folders = (),
        trust_remote_code: bool = False,
        backend: Backend | None = None,
        device: str | None = None,
    ) -> "Encoder":
        """Load the exact recipe of a stored feature. Its rows then have the columns of the feature's input.

        Args:
            store: A store, or its folder or `s3://` URL.
            feature: MODEL:INPUT[:VIEW][@REF].
            dataset: Its name, if the store has several.
            weights: The new place of the model's folder, if it has moved.
            trust_remote_code: Whether to run the code that a checkpoint brings with it.
            backend: By default, the fastest that is ready.
            device: `"cpu"`, `"mps"`, `"cuda"` or `"cuda:N"`. By default, the best one here.

        Returns:
            An encoder whose vectors can stand beside the stored ones.

        Example:
            ```python
            encoder = featurestore.Encoder.from_feature(store, "minilm:claim")
            print(encoder.encode({"claim": "a flooded motorway"}).shape)
            ```
        """
        encoder = cls.__new__(cls)
        choice = Choice.of_feature(open_store(store), feature, dataset, weights)
        encoder._load(choice, Machine(backend, device, trust_remote_code))
        return encoder

    def __repr__(self) -> str:
        return f"<Encoder {self._choice.settings.name}, {self.view}, {self.recipe['precision']}>"

    def encode(self, rows: Any) -> np.ndarray:
        """Embed rows. One that can't be embedded, such as an empty text, is an error that gives its number.

        Args:
            rows: A list of rows, a DataFrame, or one row. A row is a text, an image, or a list or dict of those that
                the model is shown together. An image is a `Path`, a file's bytes or a PIL image. A string is a
                path only in a feature's image column, or for a model that takes no text.

        Returns:
            A float32 matrix with a vector for each row, in order. For a single text, image or dict, that vector.
            In a `tokens` view, each row has a matrix of its own.
        """
        tower, contents = self._choice.read(rows)
        if not contents:
            return np.empty((0, self._encoder.width(tower, self.view)), np.float32)
        vectors = vectors_of(self._encoder.embed(tower, contents), self.view)
        if is_token_view(self.view):
            vectors = np.fromiter((tokens.vectors for tokens in vectors[:, 0]), object)
        return vectors[0] if is_one_row(rows, self._choice.columns or ()) else vectors

    def _load(self, choice: Choice, machine: Machine) -> None:
        self.view = choice.view
        self.recipe = choice.settings.recipe.to_json()
        self._choice = choice
        self._encoder = EngineEncoder(choice.settings, choice.views, machine)
