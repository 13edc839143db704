"""`logistic` and `svm` on many rows of many classes, beside one fit of scikit-learn at the C that fstore chose."""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import StandardScaler

import featurestore
from benchmarks.figures import report
from benchmarks.vectors import sentences

FEATURE = "made:text"
WIDTH = 384
CLASS_PULL = 0.4  # how far a row lies toward its class's own direction


def generated(folder: Path, rows: int, classes: int) -> featurestore.Store:
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=rows)
    splits = random.choice(["train", "val", "test"], rows, p=[0.9, 0.05, 0.05])
    lines = (f"{row},{splits[row]},class{labels[row]},text {row}\n" for row in range(rows))
    (folder / "rows.csv").write_text("id,split,label,text\n" + "".join(lines))
    store = featurestore.open(folder / "store")
    store.add_dataset("rows", folder / "rows.csv")
    vectors = sentences(rows, WIDTH, 1) + CLASS_PULL * sentences(classes, WIDTH, 2)[labels]
    store.import_vectors(FEATURE, vectors, table_order=True)
    return store


def lines(store: featurestore.Store):
    chosen = {}
    for command in (featurestore.logistic, featurestore.svm):
        started = time.perf_counter()
        [run] = command(store, FEATURE)
        chosen[command.__name__] = run.settings["C"]
        yield f"fstore {command.__name__}", run.settings["C"], time.perf_counter() - started, run.scores["macro_f1"]
    started = time.perf_counter()
    train, test = (store.read(FEATURE, split) for split in ("train", "test"))
    scaler = StandardScaler().fit(train.vectors)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(C=chosen["logistic"]).fit(scaler.transform(train.vectors), train.labels)
    score = f1_score(test.labels, model.predict(scaler.transform(test.vectors)), average="macro")
    yield "LogisticRegression, one fit", chosen["logistic"], time.perf_counter() - started, score


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rows, classes = (2000, 20) if parser.parse_args(argv).quick else (200_000, 500)
    with tempfile.TemporaryDirectory() as folder:
        headers = [f"{rows:,} rows of {WIDTH}, {classes} classes", "C", "seconds", "macro-F1"]
        report(lines(generated(Path(folder), rows, classes)), headers, floatfmt=("", "g", ".1f", ".3f"))


if __name__ == "__main__":
    main()
