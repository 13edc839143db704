"""Exact 7-NN votes beside FAISS's flat index and scikit-learn's KNeighborsClassifier, on the same arrays."""

import argparse
import tempfile
import time
from itertools import chain

import faiss
import numpy as np
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_info

import featurestore
from benchmarks.figures import report
from benchmarks.vectors import pooled_states, sentences
from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.knn import Knn
from featurestore.probes.neighbours import nearest

K = 7
CLASSES = 3
# Train rows, queries and width.
SENTENCES = {"quick": (2000, 200, 64), "cpu": (100_000, 5000, 384), "gpu": (1_000_000, 5000, 384)}
POOLED_STATES = {"quick": (2000, 200, 64), "cpu": (30_000, 5000, 4096), "gpu": (31_500, 7500, 8192)}
REPEAT_SECONDS = 2  # a shorter search is timed again, and its best time counts


def generated(size: str):
    for make, sizes in ((sentences, SENTENCES), (pooled_states, POOLED_STATES)):
        rows, count, width = sizes[size]
        yield make.__name__.replace("_", " "), make(rows, width, 1), make(count, width, 2)


def stored(location: str, feature: str, dataset: str | None):
    store = featurestore.open(location)
    yield feature, store.read(feature, "train", dataset).vectors, store.read(feature, "test", dataset).vectors


def embedded(table: str):
    with tempfile.TemporaryDirectory() as folder:
        featurestore.open(folder).add_dataset("rows", table)
        featurestore.materialize(folder, "minilm", inputs=["text"])
        yield from stored(folder, "minilm:text", None)


def flat_neighbours(rows, queries):
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows)
    return index.search(queries, K)[1]


def best_time(work, queries):
    work(queries[:32])  # starts its threads, or the device
    times = []
    while sum(times) < REPEAT_SECONDS and len(times) < 5:
        start = time.perf_counter()
        result = work(queries)
        times.append(time.perf_counter() - start)
    return min(times), result


def race(name, rows, queries, knn):
    labels = np.random.default_rng(3).integers(CLASSES, size=len(rows))
    train = LabelledVectors(rows, labels)
    task = Problem(train, train, (rows.shape[1],), CLASSES)
    ways = {
        "FAISS, flat": lambda some: np.eye(CLASSES)[labels[flat_neighbours(rows, some)]].sum(axis=1).argmax(axis=1),
        "scikit-learn": lambda some: KNeighborsClassifier(K, n_jobs=-1).fit(rows, labels).predict(some),
        "fstore": lambda some: knn.refit(task, {"k": K}).probabilities(some).argmax(axis=1),
    }
    results = {way: best_time(work, queries) for way, work in ways.items()}
    lines = [
        (way, seconds, results["FAISS, flat"][0] / seconds, np.mean(votes == results["scikit-learn"][1]))
        for way, (seconds, votes) in results.items()
    ]
    title = f"7-NN, {name}, {len(rows):,} × {rows.shape[1]:,}, {len(queries):,} queries"
    report(lines, [title, "seconds", "× FAISS", "scikit-learn's vote"], floatfmt=("", ".2f", ".1f", ".2%"))
    ours = nearest(rows, queries, K, knn.gpu).squares[:200, :K]
    gaps = rows[flat_neighbours(rows, queries[:200])] - queries[:200, None]
    theirs = np.sort(np.square(gaps, dtype=np.float64).sum(axis=2))
    print(f"\nNeighbours as near as FAISS's: {np.mean(ours <= theirs * (1 + 1e-6)):.2%}\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--store", help="with --feature: search its train rows for its test rows")
    parser.add_argument("--table", help="also race on `minilm`'s vectors of this table's column `text`")
    parser.add_argument("--feature")
    parser.add_argument("--dataset")
    options = parser.parse_args(argv)
    if bool(options.store) != bool(options.feature):
        parser.error("--store and --feature go together")
    knn = Knn([K], "euclidean", "uniform", options.device)
    device = "cpu" if knn.gpu is None else "gpu"
    if options.store:
        cases = stored(options.store, options.feature, options.dataset)
    else:
        cases = generated("quick" if options.quick else device)
    for case in chain(cases, embedded(options.table) if options.table else ()):
        race(*case, knn)
    print(f"fstore ran on the {device}.")
    for library in ("numpy", "faiss"):
        blas = [each for each in threadpool_info() if library in each["filepath"] and "architecture" in each]
        print(f"{library}'s BLAS kernels: {', '.join(each['architecture'] for each in blas) or 'the system’s'}")


if __name__ == "__main__":
    main()
