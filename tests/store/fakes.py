"""A tiny embedder that drives a store as the engine does, and tables for it to embed."""

import csv
import hashlib
from pathlib import Path

import numpy as np

from featurestore.errors import DamagedError
from featurestore.store import Key

WIDTH = 8
LABELS = ("yes", "no", "maybe")
SPLITS = ("train", "test", "train", "val")


def vector(text, recipe="a", view="mean", width=WIDTH):
    """What the fake model gives for a text."""
    raw = hashlib.shake_128(f"{recipe}/{view}/{text}".encode()).digest(2 * width)
    return np.frombuffer(raw, "<i2").astype(np.float32)


def vectors(texts, recipe="a", view="mean", width=WIDTH):
    return np.array([vector(text, recipe, view, width) for text in texts], np.float32).reshape(-1, width)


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


def embed(
    store, model="fake", recipe="a", views=("mean",), width=WIDTH, splits=(), dataset=None, force=False, on_batch=None
):
    """Materialize the input `claim`, and return the texts that were computed.

    A text with "broken" in it is unreadable, and one with "long" in it is cut.
    """
    table = store.dataset(dataset)
    reusable = store.reusable(f"recipe-{recipe}", fresh=force)
    computed = []
    for split in splits or table.splits:
        key = Key(table.name, model, "claim", split)
        contents = table.contents("claim", split)
        latest = store.latest(key)
        same = latest and (latest.fingerprint, latest.signature) == (reusable.fingerprint, contents.signature)
        if same and not force and not latest.damaged and set(views) <= set(latest.views):
            continue
        for attempt in range(3):
            computed += _compute(reusable, table, split, contents, recipe, views, width, on_batch)
            facts = {"recipe": {"precision": "fp32", "weights": recipe}, "settings": {"weights": recipe}}
            try:
                reusable.publish(key, table, contents, views=views, default_view=views[0], provenance={}, **facts)
                break
            except DamagedError:
                if attempt == 2:
                    raise
    reusable.release()
    return computed


def _compute(reusable, table, split, contents, recipe, views, width, on_batch):
    missing = np.flatnonzero(reusable.missing(contents.digests, views))
    todo = missing[np.unique(contents.digests[missing], return_index=True)[1]]  # in no useful order, as in the engine
    computed = []
    with reusable.writer() as writer:
        for batch in np.split(todo, range(16, len(todo), 16)):
            texts = np.array([cells[0] for cells in table.shown("claim", split, contents.positions[batch])], str)
            broken = np.strings.find(texts, "broken") >= 0
            for index in batch[broken]:
                writer.skip(contents.digests[index : index + 1].tobytes(), "it is broken")
            good = texts[~broken].tolist()
            made = {view: vectors(good, recipe, view, width) for view in views}
            writer.add(contents.digests[batch[~broken]], made, np.array(["long" in text for text in good], bool))
            computed += texts.tolist()
            if on_batch:
                on_batch(texts.tolist())
    return computed
