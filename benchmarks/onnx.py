"""Exports beside torch and the peers on a CPU; or, at true shapes, ONNX Runtime and TensorRT beside torch on a GPU."""

import argparse
import csv
import os
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from tabulate import tabulate

from benchmarks.embedding import distinct_rows
from benchmarks.figures import report
from benchmarks.peers import Loop, SentenceTransformers
from benchmarks.race import Race, compiling, release_memory
from featurestore.engine.backends import in_precision
from featurestore.engine.onnx.rows import made_up
from featurestore.errors import FstoreError
from featurestore.models.precision import native_precision
from tests.checkpoints.true_shapes import write_checkpoint

# Model, input, rows, and the peer whose default is the one to beat.
CPU_JOBS = [("minilm", "claim", 1500, SentenceTransformers), ("siglip-base", "claim_image", 64, Loop)]
SHAPES = ["siglip", "vit-bigg"]
DEFAULT_BATCH = 32  # sentence-transformers' own


def generated_table(folder: Path, column: str, count: int) -> Path:
    if column.endswith("image"):
        cells = [str(folder / f"{number}.jpg") for number in range(count)]
        for file, [image] in zip(cells, made_up("image"), strict=False):
            image.save(file)
    else:
        cells = [f"{number}. {text}" for number, [text] in enumerate(islice(made_up("text"), count))]
    with (folder / f"{column}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([(column, "split"), *((cell, "train") for cell in cells)])
    return folder / f"{column}.csv"


def on_the_cpu(options: argparse.Namespace, scratch: Path) -> None:
    lines = []
    native = native_precision("cpu")
    for model, column, count, usual in CPU_JOBS:
        count = count // 16 if options.quick else count
        if options.data:
            source = options.data if options.data.is_file() else min(options.data.glob("*.csv"))
            table = distinct_rows(source, column, count, scratch / f"{column}.csv")
        else:
            table = generated_table(scratch, column, count)
        seconds = {}
        for backend, precision in dict.fromkeys(
            [("torch", "fp32"), ("torch", native), ("onnx", "fp32"), ("onnx", "int8")]
        ):
            race = Race(model, model, table, [column], dict(backend=backend, precision=precision, device="cpu")).run()
            seconds[f"fstore, {backend} {precision}"] = race.seconds
        fastest = min(took for name, took in seconds.items() if "onnx" in name)
        seconds |= peer_seconds(race, usual, native, options.quick)
        lines += [
            (model, race.count, name, race.count / took, f"{took / fastest:.2f}×") for name, took in seconds.items()
        ]
    print(tabulate(lines, ["Model", "Rows", "Run", "Rows/s", "Fastest export against it"], "github", floatfmt=",.1f"))


def peer_seconds(race: Race, usual, native: str, quick: bool) -> dict[str, float]:
    """The peer as it comes, and then each peer that takes the model at its fastest precision, batch and attention."""
    race.settings = in_precision(race.settings, "fp32")
    seconds = {f"{usual.name}, default": race.untuned(usual, DEFAULT_BATCH)}
    if not quick:
        race.settings = in_precision(race.settings, native)
        tuned = race.peers(tuple(dict.fromkeys([usual, Loop])))
        seconds |= {f"{name}, tuned, {native}": timing.seconds for name, timing in tuned.items()}
    if not quick and usual is SentenceTransformers:
        race.settings = in_precision(race.settings, "fp32")
        seconds |= {f"{name}, tuned": timing.seconds for name, timing in race.peers((QuantizedSentences,)).items()}
    return seconds


class QuantizedSentences(SentenceTransformers):
    """Its own ONNX backend needs Optimum, which can't be installed beside this transformers. Torch's int8 can."""

    name = "sentence-transformers, dynamic int8"

    def load(self) -> None:
        super().load()
        torch.ao.quantization.quantize_dynamic(self.network, {torch.nn.Linear}, inplace=True)


def at_true_shapes(options: argparse.Namespace, scratch: Path) -> Iterator[tuple]:
    """Random weights. A run that can't be made is named with its reason."""
    device = options.device
    precision = "fp16" if options.device.startswith("cuda") else "fp32"
    table = generated_table(scratch, "claim_image", 16 if options.tiny else 256 if options.quick else 2048)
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
    parser.add_argument("--data", type=Path, help="a CSV file of claim and claim_image, or its folder")
    parser.add_argument("--device", default="cpu", help="cuda compares the providers at true shapes")
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=SHAPES, help="the shapes of that comparison")
    parser.add_argument("--tiny", action="store_true", help="that comparison, on tiny models")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(argv)
    if options.tiny or options.device != "cpu":
        # Exports of random weights are of no use later, so they stay out of the user's cache.
        with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, FSTORE_CACHE=scratch):
            headers = ["Shape", "Run", "Images/s", "Against torch", "Not run, because"]
            report(at_true_shapes(options, Path(scratch)), headers)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            on_the_cpu(options, Path(scratch))


if __name__ == "__main__":
    main()
