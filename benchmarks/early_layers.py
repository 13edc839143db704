"""A job that stops at an early layer, against the whole model."""

import argparse
import random
import tempfile
from pathlib import Path

import featurestore
from benchmarks.figures import report
from tests.engine.tables import WORDS
from tests.engine.tiny import checkpoint


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2")
    parser.add_argument("--layers", type=int, nargs="+", default=[15, 1])
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--device")
    parser.add_argument("--quick", action="store_true", help="few rows and a tiny random model, offline")
    options = parser.parse_args(argv)
    model = checkpoint("llama") if options.quick else options.model
    views = ["mean", *(f"mean-l{layer}" for layer in ([1] if options.quick else options.layers))]
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=24)) for _ in range(20 if options.quick else options.rows)]
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        store = featurestore.open(Path(folder, "store"))
        store.add_dataset("rows", {"split": ["train"] * len(texts), "text": texts}, text="text")
        store.add_dataset("warm-up", {"split": ["train"], "text": ["a row"]}, text="text")
        for view in views:
            job = dict(name=view, views=view, backend="torch", device=options.device)
            featurestore.materialize(store, model, dataset="warm-up", **job)
            seconds[view] = featurestore.materialize(store, model, dataset="rows", **job).seconds
    lines = [(view, taken, seconds["mean"] / taken) for view, taken in seconds.items()]
    report(lines, ["View", "Seconds, with loading", "Times as fast"], floatfmt=".2f")


if __name__ == "__main__":
    main()
