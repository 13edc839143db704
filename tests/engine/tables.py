"""Small tables of claims and pictures."""

import csv

import numpy as np
from PIL import Image

import featurestore

WORDS = "the a red blue river bridge photo shows crowd storm old city near was taken in true false".split()  # noqa: SIM905
SIZES = [(40, 30), (20, 64), (33, 33), (90, 25)]


def sentence(rng, words):
    return " ".join(rng.choice(WORDS, words))


def claims(folder, count=8, seed=0):
    """Rows that repeat claims and pictures, with one text that no tiny model takes whole and one of one word."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number, (width, height) in enumerate(SIZES):
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"{number}.png")
    texts = [sentence(rng, rng.integers(3, 9)) for _ in range(count - 2)]
    return [
        {
            "id": f"r{number}",
            "split": "train" if number % 4 else "test",
            "claim": texts[number % len(texts)],
            "claim_image": f"{number % 4}.png",
            "evidence": "hi" if number == 2 else sentence(rng, 300 if number == 1 else rng.integers(5, 30)),
            "evidence_image": f"{number // 2 % 4}.png",
            "label": ["yes", "no"][number % 2],
        }
        for number in range(count)
    ]


def add(folder, rows, name="claims", store=None):
    """Write the rows as a CSV file, and add it to the folder's store."""
    with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    store = store or featurestore.open(folder / "store")
    store.add_dataset(name, folder / f"{name}.csv")
    return store


def shown(folder, row, columns):
    """A row's cells as a model should see them: pictures first and once each, then the texts as lines."""
    files = dict.fromkeys(row[column] for column in columns if column.endswith("image"))
    text = "\n".join(row[column] for column in columns if not column.endswith("image"))
    return [Image.open(folder / file).convert("RGB") for file in files], text


def vectors(store, feature, dataset=None):
    """Every split's vectors, by row id."""
    reads = [store.read(feature, split=split, dataset=dataset) for split in store.dataset(dataset).splits]
    return {row: vector for read in reads for row, vector in zip(read.ids.tolist(), read.vectors, strict=True)}


def relative_error(got, want):
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def centred_cosine(got, want):
    got = got - want.mean(0)
    want = want - want.mean(0)
    return float(np.mean((got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)))
