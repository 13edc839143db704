"""ONNX Runtime and TensorRT beside torch on a GPU, at true shapes. `cpu_peers` races the exports on a CPU."""

import argparse
import csv
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.figures import report
from benchmarks.race import Race, compiling, release_memory
from featurestore.engine.onnx.rows import made_up
from featurestore.errors import FstoreError
from tests.checkpoints.true_shapes import write_checkpoint

SHAPES = ["siglip", "vit-bigg"]


def photo_table(folder: Path, count: int) -> Path:
    files = [folder / f"{number}.jpg" for number in range(count)]
    for file, [image] in zip(files, made_up("image"), strict=False):
        image.save(file)
    with (folder / "photos.csv").open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("claim_image", "split"), *((file, "train") for file in files)])
    return folder / "photos.csv"


def at_true_shapes(options: argparse.Namespace, scratch: Path) -> Iterator[tuple]:
    """Random weights. A run that can't be made is named with its reason."""
    device = options.device
    precision = "fp16" if options.device.startswith("cuda") else "fp32"
    table = photo_table(scratch, 16 if options.tiny else 256 if options.quick else 2048)
    runs = {"torch": "torch", "torch, compiled": "torch", "ONNX Runtime": "onnx", "TensorRT": "tensorrt"}
    for model in options.only:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            flags = dict(weights=write_checkpoint(model, folder, options.tiny), precision=precision, device=device)
            rates = {}
            for name, backend in runs.items():
                race = Race(f"{model}, {name}", model, table, ["claim_image"], flags | dict(backend=backend))
                try:
                    with compiling("compiled" in name):
                        rates[name] = race.run().count / race.seconds
                    yield model, name, f"{rates[name]:,.1f}", f"{rates[name] / rates['torch']:.2f}×", ""
                except FstoreError as error:
                    if backend == "torch":
                        raise
                    yield model, name, "", "", str(error).partition("\n")[0]
                release_memory()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--tiny", action="store_true", help="tiny models, which a CPU can run")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(argv)
    # Exports of random weights are of no use later, so they stay out of the user's cache.
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, FSTORE_CACHE=scratch):
        report(
            at_true_shapes(options, Path(scratch)), ["Shape", "Run", "Images/s", "Against torch", "Not run, because"]
        )


if __name__ == "__main__":
    main()
