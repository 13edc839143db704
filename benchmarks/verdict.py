"""The main job: qwen-vl and idefics2 at true shape, on random weights. Is the fast path right, and how fast?"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.figures import report
from benchmarks.processes import elsewhere
from benchmarks.race import compiling
from benchmarks.trios import measure, mocheg_like
from tests.checkpoints.true_shapes import write_checkpoint

PRESETS = ("qwen-vl", "idefics2")
HEADERS = ["preset", "precision", "path", "error", "tolerance", "failed paths", "rows/s"]
HEADERS += ["loading, s", "checking and compiling, s", "peak GPU memory, GB"]


def measure_compiled(preset: str, weights: Path, table: Path) -> dict:
    with compiling(True):
        return measure(preset, weights, table, None)


def lines(rows: int, tiny: bool, failures: list[str]) -> Iterator[tuple]:
    with tempfile.TemporaryDirectory() as home:
        table = mocheg_like(home, rows)
        for preset in PRESETS:
            with tempfile.TemporaryDirectory() as folder:
                result = elsewhere(measure_compiled, preset, write_checkpoint(preset, folder, tiny), table)
            check = result["provenance"]["check"]
            failures += [f"{preset}: {path}" for path in check["failed"]]
            rate = rows / (result["seconds"] - result["load_seconds"] - check["compile_seconds"])
            outcome = (check["path"], check["error"], check["tolerance"], ", ".join(check["failed"]))
            yield preset, result["precision"], *outcome, rate, result["load_seconds"], check["seconds"], result["peak"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tiny", "--quick", action="store_true", help="tiny models, which a CPU can run")
    options = parser.parse_args(argv)
    if not (options.tiny or torch.cuda.is_available()):
        sys.exit("True shapes need a CUDA device. --tiny runs on the CPU.")
    failures: list[str] = []
    report(lines(options.rows or (6 if options.tiny else 300), options.tiny, failures), HEADERS, floatfmt=".3g")
    if failures:
        sys.exit(f"These paths are wrong or broken here: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
