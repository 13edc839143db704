"""Make the store that every later release must open: `python -m tests.store.make_fixture`.

Run it once for each new format. The stores of older formats stay as they are.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import featurestore
from featurestore.store.io.root import FORMAT
from tests.store.fakes import add_rows, claims_of, embed, make_rows, vectors

FIXTURES = Path(__file__).parent / "fixtures"
FIRST = make_rows(24, ("train", "test", "train", "train"))
SECOND = [{**FIRST[0], "claim": "a long claim, café"}, FIRST[1], {**FIRST[2], "claim": "broken"}, *FIRST[3:]]


def interrupt(texts):
    raise KeyboardInterrupt


def main():
    store = featurestore.open(FIXTURES / f"format-{FORMAT}")
    if store.datasets():
        raise SystemExit(f"{store.location} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory() as folder:
        add_rows(store, FIRST, folder)
        embed(store)
        store.tag("first")
        add_rows(store, SECOND, folder)
        embed(store, views=("mean", "cls", "tokens"))
        store.save_model_settings("news", "fake", {"weights": "a"})
        np.save(Path(folder) / "made.npy", vectors(claims_of(SECOND), "elsewhere"))
        store.import_vectors("imported:claim", Path(folder) / "made.npy", table_order=True)
        featurestore.knn(store, "fake:claim")
        with suppress(KeyboardInterrupt):
            embed(store, "unfinished", recipe="b", views=("mean", "tokens"), on_batch=interrupt)


if __name__ == "__main__":
    main()
