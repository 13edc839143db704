"""`knn`, `search` and `probe` on a feature that fits in memory, and again with less memory than it needs."""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tabulate import tabulate

import featurestore
from benchmarks.generated import LABELS, WIDTH
from benchmarks.processes import elsewhere, fstore
from featurestore.util.host import available_memory

SCORED = 2_000  # rows of val, and of test
COMMANDS = ["search made:claim --id 7", "knn", "probe --epochs 2"]


def write_store(folder: Path, rows: int) -> None:
    splits = ["val"] * SCORED + ["test"] * SCORED + ["train"] * (rows - 2 * SCORED)
    lines = (f"{row},{split},{LABELS[row % 3]},claim {row}\n" for row, split in enumerate(splits))
    (folder / "rows.csv").write_text("id,split,label,claim\n" + "".join(lines))
    vectors = np.random.default_rng(0).random((rows, WIDTH), np.float32)
    vectors[np.arange(rows), np.arange(rows) % 3] += 1
    store = featurestore.open(folder / "store")
    store.add_dataset("rows", folder / "rows.csv")
    store.import_vectors("made:claim", vectors, table_order=True)


def hold(size: int, held, released) -> None:
    ballast = np.ones(size, np.uint8)
    held.set()
    released.wait()
    del ballast


@contextmanager
def memory_cut_to(size: float) -> Iterator[None]:
    """Another process takes the rest. On a machine with swap, that is swapped out and the limit is not real."""
    context = multiprocessing.get_context("spawn")
    held = context.Event()
    released = context.Event()
    holder = context.Process(target=hold, args=(max(0, int(available_memory() - size)), held, released), daemon=True)
    holder.start()
    while holder.is_alive() and not held.wait(1):
        pass
    yield
    if not holder.is_alive():
        raise SystemExit("The process that held the memory was killed, so the figures would be wrong.")
    released.set()
    holder.join()


def answer(printed: str) -> list:
    """The hits or the scores, without what differs from run to run."""
    return [[each.get(key) for key in ("id", "distance", "val_macro_f1", "confusion")] for each in json.loads(printed)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small feature, and memory is not limited")
    parser.add_argument("--folder", help="where to work; it takes about 9 GB")
    options = parser.parse_args(argv)
    rows, memory = (6_000, available_memory()) if options.quick else (1_000_000, 2.5e9)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).resolve()
        elsewhere(write_store, folder, rows)
        roomy = [fstore(folder, f"{command} --json") for command in COMMANDS]
        with memory_cut_to(memory):
            tight = [fstore(folder, f"{command} --json") for command in COMMANDS]
    lines = [
        (command, one.seconds, other.seconds, "yes" if answer(one.printed) == answer(other.printed) else "NO")
        for command, one, other in zip(COMMANDS, roomy, tight, strict=True)
    ]
    headers = [f"{rows * WIDTH * 4 / 1e9:.1f} GB of vectors", "All memory, s", f"{memory / 1e9:.1f} GB free, s", "Same"]
    print(tabulate(lines, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
