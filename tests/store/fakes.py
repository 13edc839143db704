"""A stand-in for a model, which lets `materialize` run without torch, and tables for it to embed."""

import csv
import hashlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import featurestore
from featurestore.engine import materialize
from featurestore.engine.rows.windows import Encoded
from featurestore.models.recipe import Recipe
from featurestore.models.settings import ModelSettings
from featurestore.models.traits import Tower, Traits
from featurestore.util.arrays.tokens import Tokens

WIDTH = 8
BATCH_ROWS = 16
LABELS = ("yes", "no", "maybe")
SPLITS = ("train", "test", "train", "val")


def vector(text, recipe="a", view="mean", width=WIDTH):
    """What the fake model gives for a text."""
    raw = hashlib.shake_128(f"{recipe}/{view}/{text}".encode()).digest(2 * width)
    return np.frombuffer(raw, "<i2").astype(np.float32)


def vectors(texts, recipe="a", view="mean", width=WIDTH):
    return np.array([vector(text, recipe, view, width) for text in texts], np.float32).reshape(-1, width)


def tokens(text, recipe="a", width=WIDTH):
    """The fake model's tokens for a text: from one to five."""
    ids = np.frombuffer(hashlib.shake_128(text.encode()).digest(5), np.uint8).astype(np.int32)
    ids = ids[: 1 + ids[0] % 5]
    return Tokens(vectors([f"{text}/{place}" for place in range(len(ids))], recipe, "tokens", width), ids)


def assert_tokens(read, texts, recipe="a"):
    want = [tokens(text, recipe) for text in texts]
    assert np.diff(read.offsets).tolist() == [len(row) for row in want]
    assert read.vectors.tolist() == [vector.tolist() for row in want for vector in row.vectors]
    assert read.token_ids.tolist() == [token for row in want for token in row.ids]


def make_rows(count=12, splits=SPLITS):
    return [
        {"id": f"r{n}", "split": splits[n % len(splits)], "label": LABELS[n % 3], "claim": f"claim number {n}"}
        for n in range(count)
    ]


def claims_of(rows, split=None):
    return [row["claim"] for row in rows if split in (None, row["split"])]


def add_rows(store, rows, folder, name="news", **options):
    path = Path(folder) / f"{name}.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return store.add_dataset(name, path, text=["claim"], **options)


class FakeRecipe(Recipe):
    """A recipe with the fingerprint and the fields that the stores in fixtures/ hold."""

    @property
    def fingerprint(self):
        return f"recipe-{self.weights}"

    def to_json(self):
        return {"precision": self.precision, "weights": self.weights}


class FakeSettings(ModelSettings):
    def to_json(self):
        return {"weights": self.recipe.weights}


@dataclass
class FakeEncoder:
    """Stands in for `Encoder`. A text with "broken" in it is unreadable, and one with "long" in it is truncated."""

    settings: ModelSettings
    width: int
    on_batch: object
    computed: list = field(default_factory=list)
    provenance: dict = field(default_factory=lambda: {"backend": "fake", "device": "cpu"})

    def embed(self, windows, views, rows):
        for window in windows:
            for start in range(0, len(window.rows), BATCH_ROWS):
                batch = {place: text for place, (text,) in enumerate(window.rows[start : start + BATCH_ROWS], start)}
                yield self.encoded(window, batch, views)
                self.computed += batch.values()
                if self.on_batch:
                    self.on_batch(list(batch.values()))

    def encoded(self, window, batch, views):
        unreadable = {place: "it is broken" for place, text in batch.items() if "broken" in text}
        places = [place for place in batch if place not in unreadable]
        texts = [batch[place] for place in places]
        made = {view: vectors(texts, self.settings.recipe.weights, view, self.width) for view in views}
        if "tokens" in views:
            made["tokens"] = np.empty((len(texts), 1), object)
            for row, text in enumerate(texts):
                made["tokens"][row, 0] = tokens(text, self.settings.recipe.weights, self.width)
        return Encoded(window, places, made, ["long" in text for text in texts], unreadable)


def embed(
    store, model="fake", recipe="a", views=("mean",), width=WIDTH, splits=(), dataset=None, force=False, on_batch=None
):
    """Materialize the input `claim`, and return the texts that were computed. Only the model is fake."""
    traits = Traits({"text": Tower(width=width, depth=1)}, default_view=views[0])
    settings = FakeSettings(model, "fake", "fake", FakeRecipe("fake", 1, recipe, "{text}", "fp32", 512), traits)
    encoder = FakeEncoder(settings, width, on_batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(materialize, "model_settings", lambda *_, **__: settings)
        patch.setattr(materialize, "check_room", lambda *_: None)  # which would tokenize
        # The whole module, since importing the real one would load torch.
        patch.setitem(sys.modules, "featurestore.engine.encoder", SimpleNamespace(Encoder=lambda *_: encoder))
        featurestore.materialize(
            store, model, dataset=dataset, splits=splits, inputs="claim", views=views, device="cpu", force=force
        )
    return encoder.computed
