"""One query at a time through the cached index, from a feature's name to its hits' cells, beside an exact search."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import faiss
import numpy as np

import featurestore
from benchmarks.figures import report
from benchmarks.vectors import sentence_blocks, sentences
from featurestore.probes.neighbours import index_cache
from featurestore.retrieval.nearest import nearest_in, row_queries
from featurestore.retrieval.search import with_cells

FEATURE = "made:claim"
WIDTH = 384
K = 10
QUERIES = 200
PEER_QUERIES = 10
FILTERS = {"a tenth": "tenth=yes", "a thousandth": "thousandth=yes"}


def make_store(folder, rows):
    with (folder / "rows.csv").open("w") as file:
        file.write("id,split,label,claim,tenth,thousandth\n")
        for number in range(rows):
            split = "test" if number % 9 == 0 else "train"
            tenth, thousandth = ("no" if number % step else "yes" for step in (10, 1000))
            file.write(f"r{number},{split},l{number % 3},claim {number},{tenth},{thousandth}\n")
    with (folder / "vectors.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, WIDTH)})
        for block in sentence_blocks(rows, WIDTH, 1):
            file.write(block.data)
    store = featurestore.open(folder / "store")
    with mock.patch("os.fsync"):  # only to set up sooner
        store.add_dataset("bench", folder / "rows.csv", text=["claim"])
        store.import_vectors(FEATURE, folder / "vectors.npy", table_order=True)
    return store


def timed(work, *arguments, **keywords):
    start = time.perf_counter()
    result = work(*arguments, **keywords)
    return time.perf_counter() - start, result


def line(title, search, queries, truth=None):
    """Milliseconds for each query, and the share of the hits that are as near as the true tenth."""
    search(queries[0])
    seconds, found = zip(*(timed(search, query) for query in queries), strict=True)
    recall = ""
    if truth:
        shares = [[hit.distance <= true.distances[-1] for hit in hits] for hits, true in zip(found, truth, strict=True)]
        recall = f"{np.mean(shares):.3f}"
    return title, 1000 * np.median(seconds), 1000 * np.mean(seconds), recall


def lines(store, queries):
    def search(query, **options):  # as the server does it
        return with_cells(nearest_in(store.resolve(FEATURE), query[None], K, "euclidean", **options))[0]

    rows = store.resolve(FEATURE)
    yield line("By vector", search, queries, nearest_in(rows, queries, K, "euclidean", exact=True))
    ids = np.random.default_rng(0).choice(rows.ids, QUERIES).tolist()
    vectors, own = row_queries(rows, ids)
    truth = nearest_in(rows, vectors, K, "euclidean", own, exact=True)
    yield line("By id", lambda name: featurestore.search(store, FEATURE, id=name), ids, truth)
    for share, where in FILTERS.items():
        truth = nearest_in(rows, queries, K, "euclidean", where=where, exact=True)
        yield line(f"Among {share} of the rows", lambda query, where=where: search(query, where=where), queries, truth)
    yield line("With --exact", lambda query: search(query, exact=True), queries[:PEER_QUERIES])
    flat = faiss.IndexFlatL2(WIDTH)
    for block in rows.blocks():
        flat.add(block)
    yield line("FAISS's flat index, in memory", lambda query: flat.search(query[None], K), queries[:PEER_QUERIES])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rows", type=int, default=1_000_000, help="a million need 3.5 GB of disk")
    options = parser.parse_args(argv)
    rows = 5000 if options.quick else options.rows
    index_cache.LEAST_ROWS = min(rows, index_cache.LEAST_ROWS)
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, FSTORE_CACHE=f"{name}/cache"):
        store = make_store(Path(name), rows)
        building, [hit, *_] = timed(featurestore.search, store, FEATURE, id="r0")
        index_cache._holder.cache_clear()
        opening, _ = timed(featurestore.search, store.location, FEATURE, id="r0")
        size = sum(file.stat().st_size for file in Path(name, "cache/indexes").iterdir())
        print(f"The first search took {building:.1f} s, and left an index of {size / 1e6:,.0f} MB.")
        print(f"It states a recall of {hit.recall}. A search that opens the store and it takes {opening:.2f} s.\n")
        headers = [f"Ten neighbours, {rows:,} × {WIDTH}", "median, ms", "mean, ms", "recall"]
        report(lines(store, sentences(QUERIES, WIDTH, 2)), headers, floatfmt=("", ".1f", ".1f", ".3f"))


if __name__ == "__main__":
    main()
