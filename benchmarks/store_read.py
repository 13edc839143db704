"""Reading from the store, beside NumPy and a raw download. Files are in the page cache; each figure is a best of 5."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from tabulate import tabulate

import featurestore
from featurestore.util import s3

WIDTH = 1024
FEATURE = "made:claim"


def best(work):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def make_files(folder, rows):
    """A table, and a .npy of its vectors."""
    table = folder / f"{rows}.csv"
    vectors = folder / f"{rows}.npy"
    table.write_text("id,split,label,claim\n" + "".join(f"r{n},train,l{n % 3},claim {n}\n" for n in range(rows)))
    block = np.random.default_rng(0).random((4096, WIDTH), np.float32)
    with vectors.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, WIDTH)})
        for start in range(0, rows, len(block)):
            file.write((block[: rows - start] + start).data)
    return table, vectors


def make_store(location, table, vectors):
    store = featurestore.open(location)
    store.add_dataset("bench", table, text=["claim"])
    store.import_vectors(FEATURE, vectors, table_order=True)
    return store


def cold_read(store, **options):
    """A store that was just opened, so that it has loaded no ids."""
    return featurestore.open(store.location).read(FEATURE, "train", **options).vectors


def whole_reads(folder, rows):
    table, vectors = make_files(folder, rows)
    store = make_store(folder / "whole", table, vectors)
    title = f"{rows * WIDTH * 4 / 1e6:,.0f} MB"
    assert np.array_equal(cold_read(store), np.load(vectors))
    yield f"`read` of {title}", best(lambda: cold_read(store)), "`np.load`", best(lambda: np.load(vectors))
    if not shutil.which("minio"):
        print("S3 is not measured, since `minio` is not on PATH.", file=sys.stderr)
        return

    from tests.s3_server import S3Server

    with S3Server(folder / "minio") as server, mock.patch.dict(os.environ, server.environment):
        store = make_store(server.new_url(), table, vectors)
        client, prefix = s3.client_for(store.location)
        keys = [item["path"] for item in client.list(f"{prefix}/bench").collect()]
        client.put("whole.npy", vectors)

        def download():
            with ThreadPoolExecutor(store.storage.threads) as threads:
                return list(threads.map(lambda key: client.get(key).bytes(), keys))

        seconds = best(lambda: cold_read(store))
        yield f"`read` of {title} from S3", seconds, "downloading the same objects", best(download)
        yield "The same", seconds, "downloading one object", best(lambda: client.get("whole.npy").bytes())


def scattered_read(folder, rows):
    table, vectors = make_files(folder, rows)
    store = make_store(folder / "scattered", table, vectors)
    chosen = np.random.default_rng(0).permutation(rows)[:1000]
    ids = [f"r{number}" for number in chosen]

    def by_numpy():
        rows_by_id = {name: row for row, name in enumerate(np.load(folder / "ids.npy").tolist())}
        return np.load(vectors, mmap_mode="r")[[rows_by_id[name] for name in ids]]

    np.save(folder / "ids.npy", [f"r{number}" for number in range(rows)])
    assert np.array_equal(cold_read(store, ids=ids), by_numpy())
    seconds = best(lambda: cold_read(store, ids=ids))
    yield f"{len(ids):,} scattered ids of {rows:,} rows", seconds, "a mapped .npy, unchecked", best(by_numpy)


def listings(folder, versions):
    table, vectors = make_files(folder, 10)
    store = make_store(folder / "listed", table, vectors)

    def seconds(*words):
        return best(lambda: subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL))

    ls = ("-m", "featurestore", "ls", "--store", store.location)
    peer = ("`import numpy`", seconds("-c", "import numpy"))
    yield "`fstore ls`, 1 version", seconds(*ls), *peer
    with mock.patch("os.fsync"):  # only to set up sooner
        for number in range(1, versions):
            store.import_vectors(f"made{number}:claim", vectors, table_order=True)
    yield f"`fstore ls`, {versions:,} versions, each its own feature", seconds(*ls), *peer
    store = make_store(folder / "edited", table, vectors)
    with mock.patch("os.fsync"):
        for number in range(1, versions * 3 // 10):
            table.write_text(table.read_text().rstrip() + " more\n")
            store.add_dataset("bench", table, text=["claim"])
            store.import_vectors(FEATURE, np.load(vectors) + number, table_order=True)
    log = ("-m", "featurestore", "log", "--store", store.location)
    yield f"`fstore log`, {versions * 3 // 10:,} versions of a table and its feature", seconds(*log), *peer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes; the default needs 9 GB of disk")
    sizes = (2000, 3000, 10) if parser.parse_args(argv).quick else (122_070, 1_000_000, 1000)
    rows = []
    for measure, size in zip((whole_reads, scattered_read, listings), sizes, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            for work, ours, peer, theirs in measure(Path(folder), size):
                rows.append((work, f"{ours:.3f}", peer, f"{theirs:.3f}", f"{ours / theirs:.2f}×"))
    print(
        tabulate(
            rows,
            ["Work", "fstore, s", "Peer", "Peer, s", "fstore's time / the peer's"],
            "github",
            disable_numparse=True,
        )
    )


if __name__ == "__main__":
    main()
