"""The default `logistic` on sets of labels, beside scikit-learn's one-against-rest with thresholds tuned on val.

Every way is timed from reading the store to the test's score. With no store, it generates one.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from joblib import parallel_config
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

import featurestore
from benchmarks.figures import report
from featurestore.probes.grid import LOGISTIC_C

SPLITS = ("train", "val", "test")


def generated(folder: Path, rows: int, width: int, labels: int) -> featurestore.Store:
    """Unit vectors, with labels that range from common to rare."""
    random = np.random.default_rng(0)
    vectors = random.standard_normal((rows, width)) * np.geomspace(1, 0.1, width)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    logits = 1.5 * vectors @ random.standard_normal((width, labels)) - np.linspace(1.5, 5.5, labels)
    truth = logits > random.logistic(size=logits.shape)
    ids = [f"r{number}" for number in range(rows)]
    splits = random.choice(SPLITS, rows, p=[0.7, 0.1, 0.2])
    with (folder / "rows.jsonl").open("w") as file:
        for name, split, row in zip(ids, splits, truth, strict=True):
            names = [f"l{number}" for number in np.flatnonzero(row)]
            print(json.dumps({"id": name, "split": split, "text": name, "label": names}), file=file)
    np.savez(folder / "vectors.npz", ids=ids, vectors=vectors.astype(np.float32))
    store = featurestore.open(folder / "store")
    store.add_dataset("generated", folder / "rows.jsonl", text=["text"])
    store.import_vectors("generated:text", folder / "vectors.npz")
    return store


def best_threshold(truth: np.ndarray, probabilities: np.ndarray) -> float:
    precision, recall, thresholds = precision_recall_curve(truth, probabilities)
    return thresholds[np.argmax((precision * recall / np.maximum(precision + recall, 1e-12))[:-1])]


def with_scikit_learn(costs: Sequence[float], standardize: bool, path: str, feature: str) -> tuple[float, ...]:
    """The chosen C, and the test's macro-F1 and micro-F1."""
    reads = [featurestore.open(path).read(feature, split) for split in SPLITS]
    binarizer = MultiLabelBinarizer().fit(reads[0].labels)
    scaler = StandardScaler(with_mean=standardize, with_std=standardize).fit(reads[0].vectors)
    train, val, test = ((scaler.transform(each.vectors), binarizer.transform(each.labels)) for each in reads)
    fits = []
    for c in costs:
        # Its best: a process for each core, since NumPy's and SciPy's thread pools fight over such small fits.
        with parallel_config("loky", inner_max_num_threads=1):
            model = OneVsRestClassifier(LogisticRegression(C=c, max_iter=1000), n_jobs=-1).fit(*train)
        given = model.predict_proba(val[0])
        thresholds = np.array(list(map(best_threshold, val[1].T, given.T)))
        fits.append((f1_score(val[1], given >= thresholds, average="macro"), c, model, thresholds))
    _, c, model, thresholds = max(fits, key=lambda fit: fit[0])
    predicted = model.predict_proba(test[0]) >= thresholds
    return c, *(f1_score(test[1], predicted, average=average) for average in ("macro", "micro"))


def with_fstore(path: str, feature: str) -> tuple[float, ...]:
    [run] = featurestore.logistic(path, feature)
    return run.settings["C"], run.scores["macro_f1"], run.scores["micro_f1"]


def compare(store: featurestore.Store, feature: str | None) -> None:
    feature = feature or store.features()[0].name
    ways = {
        "fstore": with_fstore,
        "scikit-learn, scaled, the same values of C": partial(with_scikit_learn, LOGISTIC_C, True),
        "scikit-learn, scaled, C = 1": partial(with_scikit_learn, [1.0], True),
        "scikit-learn, unscaled, C = 1": partial(with_scikit_learn, [1.0], False),
    }
    with_fstore(store.location, feature)  # so that neither side pays for imports, workers or a cold disk
    with_scikit_learn([LOGISTIC_C[0]], True, store.location, feature)
    found = {}
    for name, way in ways.items():
        start = time.perf_counter()
        scores = way(store.location, feature)
        found[name] = (*scores, time.perf_counter() - start)
    lines = [(name, *figures, figures[-1] / found["fstore"][-1]) for name, figures in found.items()]
    headers = [feature, "C", "macro-F1", "micro-F1", "seconds", "× fstore's time"]
    report(lines, headers, floatfmt=("", "g", ".3f", ".3f", ".2f", ".1f"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", help="with one multi-label dataset; two runs are saved in it")
    parser.add_argument("--feature", help="by default the store's first")
    parser.add_argument("--table", help="such as GoEmotions, which `minilm` embeds first")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        size = (1000, 16, 4) if options.quick else (20_000, 384, 28)
        if options.table:
            store = featurestore.open(folder)
            store.add_dataset("rows", options.table)
            featurestore.materialize(store, "minilm")
        else:
            store = featurestore.open(options.store) if options.store else generated(Path(folder), *size)
        compare(store, options.feature)


if __name__ == "__main__":
    main()
