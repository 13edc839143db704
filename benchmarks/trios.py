"""Each trio of the paper through the command line, on random weights at true shape: rows/s and peak GPU memory."""

import argparse
import contextlib
import csv
import io
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.figures import report
from benchmarks.processes import elsewhere
from featurestore.cli import main as fstore
from tests.checkpoints.processors import WORDS
from tests.checkpoints.true_shapes import write_checkpoint

TRIOS = {
    "qwen": ("qwen-vl", "qwen-7b", "vit-bigg"),
    "idefics2": ("idefics2", "mistral", "siglip"),
    "paligemma": ("paligemma", "gemma", "siglip"),
}
PHOTO_SIZES = [(640, 480), (800, 450), (600, 600), (480, 720), (1024, 683)]
SMALL_CARD = 11.3e9  # what a process can allocate on a 12 GB card, beside CUDA's own context


def mocheg_like(folder: str | Path, rows: int, seed: int = 0) -> Path:
    """Write a table and its photos, and give the CSV file. As in Mocheg, claim and evidence have one photo."""
    folder = Path(folder)
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)

    def text(mean: int, spread: float) -> str:
        words = rng.lognormal(np.log(mean) - spread**2 / 2, spread)
        return " ".join(rng.choice(WORDS, int(np.clip(words, 3, 4000))))

    with (folder / "claims.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "split", "label", "claim", "claim_image", "evidence", "evidence_image"])
        for row in range(rows):
            blotches = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
            blotches.resize(PHOTO_SIZES[row % len(PHOTO_SIZES)]).save(folder / f"{row}.jpg", quality=85)
            split = {8: "val", 9: "test"}.get(row % 10, "train")
            label = ("supported", "refuted", "NEI")[row % 3]
            writer.writerow([row, split, label, text(26, 0.4), f"{row}.jpg", text(300, 0.9), f"{row}.jpg"])
    return folder / "claims.csv"


def command(*words: object) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            fstore([*map(str, words), "--json"])
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"`fstore {words[0]}` failed") from end
    return json.loads(printed.getvalue())


def measure(preset: str, weights: Path, table: Path, cap: float | None) -> dict[str, Any]:
    """One `fstore materialize` into a new store. A ballast tensor leaves `cap` bytes of the card free."""
    on_card = torch.cuda.is_available()
    spare = max(0, int(torch.cuda.mem_get_info()[0] - cap)) if cap else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda" if on_card else "cpu")
    with tempfile.TemporaryDirectory() as store:
        command("dataset", "add", "claims", table, "--store", store)
        [result] = command("materialize", "--model", preset, "--weights", weights, "--store", store)["models"]
    return result | {"peak": (torch.cuda.max_memory_allocated() - ballast.nbytes) / 1e9 if on_card else None}


def lines(presets: list[str], rows: int, tiny: bool) -> Iterator[tuple]:
    run = measure if tiny else partial(elsewhere, measure)  # so that no run holds memory for the next
    caps = {"whole": None} | ({"12 GB": SMALL_CARD} if torch.cuda.is_available() else {})
    with tempfile.TemporaryDirectory() as home:
        table = mocheg_like(home, rows)
        for preset in presets:
            with tempfile.TemporaryDirectory() as folder:
                weights = write_checkpoint(preset, folder, tiny)
                for memory, cap in caps.items():
                    result = run(preset, weights, table, cap)
                    check = result["provenance"]["check"]
                    speed = rows / (result["seconds"] - result["load_seconds"])
                    costs = (speed, result["load_seconds"], result["peak"])
                    yield preset, result["precision"], check["path"], memory, *costs
                    if check["failed"]:
                        raise RuntimeError(f"{preset} fell back from {', '.join(check['failed'])}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trio", action="append", choices=TRIOS, help="repeats; all by default")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tiny", "--quick", action="store_true", help="tiny models, which a CPU can run")
    options = parser.parse_args(argv)
    if not (options.tiny or torch.cuda.is_available()):
        print("Skipped the trios: true shapes need a CUDA device. --tiny runs on the CPU.")
        return
    rows = options.rows or (6 if options.tiny else 200)
    presets = list(dict.fromkeys(preset for trio in options.trio or TRIOS for preset in TRIOS[trio]))
    headers = ["preset", "precision", "path", "device memory", "rows/s", "loading, s", "peak GPU memory, GB"]
    print(f"{rows} rows, each with all of the preset's inputs.\n")
    report(lines(presets, rows, options.tiny), headers, floatfmt=".1f", missingval="no GPU")


if __name__ == "__main__":
    main()
