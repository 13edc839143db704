"""Small stores of imported vectors."""

import csv
import json

import numpy as np

import featurestore

LABELS = ("maybe", "no", "yes")
SPLITS = ("train", "train", "train", "val", "test")


def make_rows(count=150, splits=SPLITS):
    return [
        {"id": f"r{n}", "split": splits[n % len(splits)], "label": LABELS[n // 5 % 3], "claim": f"claim {n}"}
        | {"evidence": f"evidence {n}"}
        for n in range(count)
    ]


def make_vectors(rows, width=20, signal=1.0, seed=0):
    random = np.random.default_rng(seed)
    centres = {label: random.standard_normal(width) * signal * 0.4 for label in sorted({row["label"] for row in rows})}
    return np.array([centres[row["label"]] + random.standard_normal(width) for row in rows], np.float32)


class Lab:
    """A store with the dataset `news`, and the features `good:claim` and `weak:evidence`."""

    def __init__(self, folder, rows=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.store, self.vectors = folder, featurestore.open(folder / "store"), {}
        self.add(rows or make_rows())
        self.put("good:claim", make_vectors(self.rows))
        self.put("weak:evidence", make_vectors(self.rows, width=18, signal=0.1, seed=1))

    def add(self, rows):
        self.rows = rows
        with (self.folder / "news.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        self.store.add_dataset("news", self.folder / "news.csv", text=["claim", "evidence"])

    def put(self, feature, vectors, keep=lambda row: True):
        """The file's rows are shuffled, so only a join by id can pair them."""
        order = [n for n in np.random.default_rng(len(self.vectors)).permutation(len(self.rows)) if keep(self.rows[n])]
        np.savez(self.folder / "vectors.npz", ids=[self.rows[n]["id"] for n in order], vectors=vectors[order])
        self.store.import_vectors(feature, self.folder / "vectors.npz")
        self.vectors[feature] = vectors

    def arrays(self, setup, split):
        chosen = [n for n, row in enumerate(self.rows) if row["split"] == split and row["label"]]
        vectors = np.hstack([self.vectors[feature][chosen] for feature in setup.split("+")])
        return vectors, np.array([self.rows[n]["label"] for n in chosen])


class TaskLab:
    """A store whose feature `good:claim` foretells the label, and the columns `amount`, `tags` and `side`."""

    TAGS = ("a", "b", "c", "rare")

    def __init__(self, folder, splits=SPLITS, count=300):
        random = np.random.default_rng(0)
        self.vectors = (random.standard_normal((count, 12)) * np.geomspace(0.5, 2, 12) + 1).astype(np.float32)
        signals = (self.vectors - 1) @ random.standard_normal((12, 5)) / 3 + random.standard_normal((count, 5)) * 0.5
        self.splits = np.resize(splits, count)
        self.truth = {
            "amount": np.round(1000 + 50 * signals[:, 0], 2),
            "tags": signals[:, 1:] > np.quantile(signals[:, 1:], [0.5, 0.6, 0.7, 0.88], axis=0).diagonal(),
            "side": np.where(signals[:, 0] > 1, "yes", "no"),
            "label": np.array(LABELS)[(signals[:, :3] + [1.5, 0, -1]).argmax(axis=1)],
        }
        ids = [f"r{n}" for n in range(count)]
        with (folder / "rows.jsonl").open("w") as file:
            for n, name in enumerate(ids):
                row = {column: truth[n].tolist() for column, truth in self.truth.items()}
                row["tags"] = np.array(self.TAGS)[row["tags"]].tolist()
                print(json.dumps({"id": name, "split": self.splits[n], "claim": f"claim {n}", **row}), file=file)
        self.store = featurestore.open(folder / "store")
        self.store.add_dataset("news", folder / "rows.jsonl", text=["claim"], label="label")
        np.savez(folder / "vectors.npz", ids=ids, vectors=self.vectors)
        self.store.import_vectors("good:claim", folder / "vectors.npz")

    def arrays(self, target, split):
        chosen = self.splits == split
        return self.vectors[chosen].astype(np.float64), self.truth[target][chosen]
