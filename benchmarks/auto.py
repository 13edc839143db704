"""`fstore auto MODEL` beside sentence-transformers' mean pooling with scikit-learn's tuned logistic regression.

Both are timed from a CSV file to the test's score, imports included, with the weights already downloaded. The file has
the columns split, label and text. With none, it generates one. `--stored` times `fstore auto` on a store instead.
"""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import report
from benchmarks.generated import WORDS, write_flat_model

COSTS = [1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0]


def write_table(path: Path, rows: int, classes: int) -> None:
    """Texts in which some words belong to the label."""
    pick = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["split", "label", "text"])
        for number in range(rows):
            label = pick.randrange(classes)
            words = [*pick.choices(WORDS[label:200:classes], k=2), *pick.choices(WORDS[:400], k=8)]
            writer.writerow(["train" if number % 4 else "test", f"class{label}", " ".join(words)])


def fstore(store: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "featurestore", *map(str, arguments), "--store", str(store)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def with_auto(store: Path, *models: str, table: Path | None = None) -> tuple[float, dict]:
    """The seconds, and the answer's record."""
    start = time.perf_counter()
    if table:
        fstore(store, "dataset", "add", "race", table)
    runs = json.loads(fstore(store, "auto", *models, "--json"))
    return time.perf_counter() - start, runs[0]


def with_peer(table: Path, source: str) -> Iterator[tuple[str, float, float]]:
    """For each way to tune: its name, the seconds with those of embedding, and the test's macro-F1."""
    start = time.perf_counter()
    import numpy as np
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
    from sklearn.preprocessing import StandardScaler

    from featurestore.models.precision import native_precision

    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(native_precision(None), "float32")  # the faster one here
    # Left alone, it would wrap each text in the chat format, which is more work.
    bare = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    network = Transformer(
        source, modality_config=bare, module_output_name="token_embeddings", model_kwargs={"dtype": dtype}
    )
    network.tokenizer.pad_token = network.tokenizer.pad_token or network.tokenizer.convert_ids_to_tokens(0)
    model = SentenceTransformer(modules=[network, Pooling(network.get_embedding_dimension(), "mean")])
    vectors = model.encode([row["text"] for row in rows], batch_size=64)
    labels = np.array([row["label"] for row in rows])
    test = np.array([row["split"] == "test" for row in rows])
    vectors = StandardScaler().fit(vectors[~test]).transform(vectors)
    embedding = time.perf_counter() - start

    ways = {"a held-out fifth": StratifiedShuffleSplit(1, test_size=0.2, random_state=0), "5 folds": 5}
    for name, folds in ways.items():
        start = time.perf_counter()
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": COSTS}, scoring="f1_macro", cv=folds)
        with warnings.catch_warnings(action="ignore"):
            predicted = search.fit(vectors[~test], labels[~test]).predict(vectors[test])
        seconds = embedding + time.perf_counter() - start
        yield f"peer, tuned on {name}", seconds, f1_score(labels[test], predicted, average="macro")


def race(folder: Path, table: Path, model: str) -> None:
    from featurestore.models.presets import presets

    seconds, run = with_auto(folder / "store", model, table=table)
    source = presets()[model].source if model in presets() else model

    def lines() -> Iterator[tuple]:
        yield "fstore auto", seconds, 1.0, run["macro_f1"]
        yield from ((name, taken, seconds / taken, score) for name, taken, score in with_peer(table, source))

    report(lines(), [table.name, "seconds", "auto's share of that", "macro-F1"], floatfmt=("", ".1f", ".2f", ".3f"))
    print(f"\nauto keeps: {', '.join(block['name'] for block in run['details']['blocks'])}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--table", type=Path, help="such as Banking77")
    parser.add_argument("--model", help="by default smollm2, or with no table a model that has no layers")
    parser.add_argument("--stored", type=Path, metavar="STORE", help="it is copied, and stays as it is")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.stored:
            seconds, run = with_auto(shutil.copytree(options.stored, folder / "store"))
            report([(run["setup"], seconds, run["scores"][run["score"]])], ["setup", "seconds", run["score"]])
        elif options.table:
            race(folder, options.table, options.model or "smollm2")
        else:
            write_table(folder / "generated.csv", *((300, 4) if options.quick else (3000, 20)))
            write_flat_model(folder / "flat")
            race(folder, folder / "generated.csv", options.model or str(folder / "flat"))


if __name__ == "__main__":
    main()
