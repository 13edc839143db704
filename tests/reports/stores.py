"""A small store with runs of every kind, and text that is markup in each format."""

import csv

import numpy as np
from PIL import Image

import featurestore
from featurestore.evaluation.runs.saving import save_predictions

MARKUP = (
    r'</script><script>window.ran=1</script><img src=x onerror="window.ran=1"> '
    r"{{7*7}} a|b *c* _d_ [e](f) `g` ~~h~~ &amp; $i$ 5% #j ^k \input{l} --m"
)
FORMULA = "=1+1"
LABELS = (FORMULA, "<b>no_</b>", "yes")


def make_rows(count=150):
    splits = ("train", "train", "val", "test", "test")
    return [
        dict(id=f"r{n}", split=splits[n % 5], label=LABELS[n // 5 % 3], claim=f"claim {n} {MARKUP}", photo=f"{n}.png")
        for n in range(count)
    ]


def colour(row_id):
    return int(row_id[1:]), 100, 200


def add_table(store, folder, rows):
    images = ["photo"] if "photo" in rows[0] else []
    for row in rows if images else ():
        Image.new("RGB", (40, 30), colour(row["id"])).save(folder / row["photo"])
    with (folder / "news.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    store.add_dataset("news", folder / "news.csv", text=["claim"], image=images)


def add_vectors(store, folder, feature, rows, signal=1.0, seed=0):
    random = np.random.default_rng(seed)
    centres = {label: random.standard_normal(12) * signal * 0.4 for label in sorted({row["label"] for row in rows})}
    vectors = np.array([centres[row["label"]] + random.standard_normal(12) for row in rows], np.float32)
    np.savez(folder / "vectors.npz", ids=[row["id"] for row in rows], vectors=vectors * signal + 50)
    store.import_vectors(feature, folder / "vectors.npz")


def make_store(folder, rows=None):
    store, rows = featurestore.open(folder / "store"), rows or make_rows()
    add_table(store, folder, rows)
    add_vectors(store, folder, "good:claim", rows)
    add_vectors(store, folder, "weak:claim", rows, signal=0.1, seed=1)
    return store


def guess(store, setup, seed=0, silent=0.2, rows=slice(None), **facts):
    """A run like a zero-shot one: no vectors, no probabilities, and some rows unanswered."""
    dataset, random = store.dataset(), np.random.default_rng(seed)
    test = dataset.rows("test")
    ids, labels = test.ids[rows], test.labels[rows]
    predicted = np.where(random.random(len(ids)) < 0.4, labels, random.choice(dataset.classes, len(ids)))
    predicted[random.random(len(ids)) < silent] = ""
    facts.setdefault("classifier", "zero-shot")
    return save_predictions(store, dataset, split="test", ids=ids, predicted=predicted, setup=setup, **facts)


def verdicts(run):
    rows = run.predictions
    return dict(zip(rows.ids.tolist(), (rows.labels == rows.predicted).tolist(), strict=True))
