"""Exact 7-NN votes beside scikit-learn's KNeighborsClassifier, on the same arrays."""

import argparse
import time

import numpy as np
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_info

from benchmarks.figures import report
from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.knn import Knn

# Train rows, queries and width.
SIZES = {"quick": (2000, 200, 64), "cpu": (30_000, 5000, 4096), "gpu": (31_500, 7500, 8192)}


def pooled_states(rows: int, width: int, seed: int) -> np.ndarray:
    """Uneven scales around a large offset."""
    scale, offset = np.random.default_rng(0).lognormal(size=(2, width)).astype(np.float32)
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32) * scale + 10 * offset


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device")
    options = parser.parse_args(argv)
    knn = Knn([7], "euclidean", "uniform", options.device)
    device = "cpu" if knn.gpu is None else "gpu"
    rows, count, width = SIZES["quick" if options.quick else device]
    train = LabelledVectors(pooled_states(rows, width, 1), np.random.default_rng(3).integers(3, size=rows))
    queries = pooled_states(count, width, 2)
    task = Problem(train, train, (width,), 3)
    ways = {
        "scikit-learn": lambda some: KNeighborsClassifier(7, n_jobs=-1).fit(train.vectors, train.labels).predict(some),
        f"fstore, {device}": lambda some: knn.refit(task, {"k": 7}).probabilities(some).argmax(axis=1),
    }
    seconds = []
    votes = []
    for predict in ways.values():
        predict(queries[:32])  # starts its threads, or the device
        start = time.perf_counter()
        votes.append(predict(queries))
        seconds.append(time.perf_counter() - start)
    lines = [
        (name, taken, seconds[0] / taken, np.mean(vote == votes[0]))
        for name, taken, vote in zip(ways, seconds, votes, strict=True)
    ]
    headers = [f"7-NN, {rows:,} × {width:,}, {count:,} queries", "seconds", "× scikit-learn", "same vote"]
    report(lines, headers, floatfmt=("", ".2f", ".1f", ".2%"))
    kernels = {each["architecture"] for each in threadpool_info() if "numpy" in each["filepath"]}
    print(f"\nNumPy's BLAS kernels: {', '.join(kernels) or 'the system’s'}")


if __name__ == "__main__":
    main()
