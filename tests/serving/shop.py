"""One small table with every kind of column and target, and tiny models' vectors of it."""

import json

import numpy as np
from PIL import Image

import featurestore
from tests.engine import tables
from tests.engine.tiny import checkpoint

COLOURS = ("red", "blue", "old")
SECRET = "zanzibar"  # in every text


def rows(folder, count=90):
    random = np.random.default_rng(0)
    made = []
    for number in range(count):
        kind = number % 3
        pixels = random.integers(0, 128, (*random.integers(20, 60, 2), 3), np.uint8)
        pixels[..., kind] += 127
        Image.fromarray(pixels).save(folder / f"{number}.png")
        words = 90 if number == 4 else random.integers(1, 6)
        made.append(
            {
                "id": f"r{number}",
                "split": ("train", "train", "train", "val", "test")[number % 5],
                "claim": f"{COLOURS[kind]} {COLOURS[kind]} {tables.sentence(random, words)} {SECRET} {number}",
                "evidence": f"{tables.sentence(random, 4)} {'</s> ' * (number % 2)}{SECRET} {number}",
                "photo": str(folder / f"{number}.png"),
                "label": COLOURS[kind],
                "tags": json.dumps([COLOURS[kind], *(["odd"] if number % 2 else [])]),
                "price": str(round(3 * kind + random.random(), 3)),
                "shop": ("north", "south")[number % 2],
            }
        )
    return made


def stocked(folder, made):
    """A store with the features `words:claim`, `words:evidence`, `eyes:photo` and the imported `mine:claim`."""
    store = featurestore.open(folder / "store")
    store.add_dataset("shop", made, label="label", text=["claim", "evidence"], image="photo")
    options = dict(precision="fp32", backend="torch")
    texts = dict(name="words", inputs=["claim", "evidence"], views="mean-l1", prompt="query: {text}")
    featurestore.materialize(store, checkpoint("bert"), **texts, **options)
    featurestore.materialize(store, checkpoint("clip"), name="eyes", inputs="photo", views="projected", **options)
    store.import_vectors("mine:claim", own_vectors(made), ids=[row["id"] for row in made])
    return store


def own_vectors(made):
    noise = np.random.default_rng(1).normal(0, 0.3, (len(made), 3))
    return (np.eye(3)[[COLOURS.index(row["label"]) for row in made]] + noise).astype(np.float32)


def scored_rows(made, run):
    """The rows that a run was scored on, in the order of its predictions."""
    by_id = {row["id"]: row for row in made}
    return [by_id[name] for name in run.predictions.ids]


def assert_same_answers(predicted, probabilities, run):
    wanted = run.target.values(run.predictions.predicted).tolist()
    if run.task == "regression":
        np.testing.assert_allclose(predicted, wanted, atol=1e-3)
    else:
        assert list(predicted) == wanted
        np.testing.assert_allclose(probabilities, run.predictions.probabilities, atol=1e-3)


def files(folder):
    return {str(path): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
