"""Kill a writer with SIGKILL at random moments, and check the store after each kill.

Four jobs in five run flat out, so that the kills fall among the writes. The fifth has a slow model, so that the
parts written every few seconds decide how much finished work is lost.
"""

import argparse
import json
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from tabulate import tabulate

import featurestore
from featurestore.store.io.publishing import list_reservations
from tests.store.fakes import add_rows, claims_of, embed, make_rows, vectors

ROWS = 1600
WIDTH = 512
SPLITS = ("train",) * 7 + ("test",)
SLOW_BATCH_SECONDS = 0.06


def job(location, recipe, pause, journal):
    with journal.open("w", buffering=1) as file:

        def finished(texts):
            print(json.dumps([time.time(), texts]), file=file)
            time.sleep(pause)

        embed(featurestore.open(location), recipe=recipe, width=WIDTH, on_batch=finished)


def run(store, recipe, pause, journal, kill_after=None):
    """Run a job in a process of its own. Returns when it was killed, or None if it ended first."""
    journal.write_text("")
    process = multiprocessing.get_context("fork").Process(target=job, args=(store.location, recipe, pause, journal))
    process.start()
    process.join(kill_after)
    killed = time.time()
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit("The job failed by itself.")
    return killed if process.exitcode else None


def is_right(store, rows, feature, recipe):
    return np.array_equal(store.read(feature).vectors, vectors(claims_of(rows), recipe, width=WIDTH))


def open_reservations(store):
    return {claim.path for claim in list_reservations(store.storage) if claim.is_open}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--quick", action="store_true", help="4 kills")
    options = parser.parse_args(argv)
    wanted = 4 if options.quick else options.kills
    chance = random.Random(0)
    rows = make_rows(ROWS, SPLITS)
    counts = Counter()
    worst_loss = 0.0

    with tempfile.TemporaryDirectory() as folder:
        store = featurestore.open(Path(folder) / "store")
        journal = Path(folder) / "journal"
        add_rows(store, rows, folder)
        started = time.time()
        run(store, "first", 0, journal)
        seconds = time.time() - started
        store.tag("first")

        while counts["kills"] < wanted:
            counts["jobs"] += 1
            recipe = f"r{counts['jobs']}"
            before = open_reservations(store)
            pause = SLOW_BATCH_SECONDS * (counts["jobs"] % 5 == 0)
            killed = run(store, recipe, pause, journal, chance.uniform(0, seconds + pause * ROWS / 16))
            if killed is None:
                continue
            counts["kills"] += 1
            counts["publishing"] += open_reservations(store) != before
            counts["whole"] += not store.verify().damaged and is_right(store, rows, "fake:claim@first", "first")
            again = set(embed(store, recipe=recipe, width=WIDTH))
            counts["equal"] += is_right(store, rows, "fake:claim", recipe)
            batches = [json.loads(line) for line in journal.read_text().split("\n")[:-1]]
            counts["resumed"] += len(again) < ROWS
            worst_loss = max([worst_loss, *(killed - at for at, texts in batches if again.intersection(texts))])
            store.gc()

    results = [
        ("Kills", counts["kills"]),
        ("Kills in the middle of a publish", counts["publishing"]),
        ("Every earlier version whole", counts["whole"]),
        ("The rerun equals a clean run", counts["equal"]),
        ("The rerun reused some of the killed job's work", counts["resumed"]),
        ("Most finished work lost, in seconds", f"{worst_loss:.1f}"),
    ]
    print(tabulate(results, ["", "Result"], "github", disable_numparse=True))
    if not counts["kills"] == counts["whole"] == counts["equal"] or worst_loss > 10:
        raise SystemExit("A promise was broken.")


if __name__ == "__main__":
    main()
