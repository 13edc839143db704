"""How the rate grows with workers, for a model that takes a fixed time for each row and no CPU."""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

import torch
from tabulate import tabulate

import featurestore
from benchmarks.generated import WIDTH, write_flat_model, write_table
from featurestore.engine.torch.pending import PendingVectors
from featurestore.engine.workers import driver
from featurestore.engine.workers.worker import Worker

LATENCY = 0.01  # seconds a row


class FixedLatency(Worker):
    """A real worker whose network only sleeps. All of them start together, so that start-up can be told apart."""

    def load(self):
        encoder = super().load()
        folder = Path(self.assignment.store).parent
        encoder.runner.collate = list
        encoder.runner.launch = self.sleep
        self.device = threading.Lock()
        (folder / f"{os.getpid()}.ready").touch()
        while len(list(folder.glob("*.ready"))) < int(folder.name):
            time.sleep(0.01)
        return encoder

    def sleep(self, prompts, views):
        with self.device:
            time.sleep(LATENCY * len(prompts))
        return PendingVectors({str(view): torch.ones(len(prompts), WIDTH) for view in views})


def run(home: Path, workers: int) -> tuple[float, float]:
    """Seconds until every worker is ready, and from then until the versions are published."""
    folder = home / str(workers)
    store = featurestore.open(folder / "store")
    store.add_dataset("rows", home / "rows.csv")
    started = time.time()
    featurestore.materialize(store, home / "flat", workers=workers, device="cpu", precision="fp32")
    ended = time.time()
    ready = max(file.stat().st_mtime for file in folder.glob("*.ready"))
    return ready - started, ended - ready


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rows, counts = (200, (1, 2)) if parser.parse_args(argv).quick else (8_000, (1, 4))
    with tempfile.TemporaryDirectory() as name, patch.object(driver, "Worker", FixedLatency):
        write_flat_model(Path(name) / "flat")
        write_table(Path(name) / "rows.csv", rows)
        times = {count: run(Path(name), count) for count in counts}
    lines = [
        (count, start_up, seconds, rows / seconds, count / LATENCY, times[1][1] / seconds)
        for count, (start_up, seconds) in times.items()
    ]
    headers = ["workers", "start-up, s", f"{rows:,} rows, s", "rows/s", "the model's own rows/s", "against one worker"]
    print(tabulate(lines, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    from benchmarks import workers  # by its own name, under which the workers' processes can import it

    workers.main()
