"""`materialize` beside its peers on a GPU, on random weights at true shapes."""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.figures import report
from benchmarks.peers import Loop
from benchmarks.race import Race, compiling, fastest, release_memory
from benchmarks.trios import mocheg_like
from featurestore.engine.torch.pack import pack
from featurestore.models.precision import obstacle
from featurestore.util.runtimes.devices import choose_device
from tests.checkpoints.true_shapes import tensor_shapes, write_checkpoint

Line = tuple[str, str, str]  # work, measured, target


def calls_a_second(task: Callable[[], object], device: torch.device, calls: int) -> float:
    for count in (3, calls):  # the first round warms up
        started = time.perf_counter()
        for _ in range(count):
            task()
        torch.get_device_module(device).synchronize()
    return calls / (time.perf_counter() - started)


def matmul_rate(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 256
    square = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    return 2 * side**3 * calls_a_second(lambda: square @ square, device, 1000)


def text(weights: Path, table: Path, device: torch.device, precisions: list[str]) -> Iterator[Line]:
    for precision in [each for each in precisions if each in ("nf4", "bf16")]:
        title = f"mistral, evidence, {precision}"
        race = Race(title, "mistral", table, ["evidence"], {"weights": weights, "precision": precision}).run()
        peers = race.peers()
        yield title, f"{fastest(peers) / race.seconds:.2f}× the fastest of {', '.join(peers)}", "1.5×"
        model = race.settings.open()
        prompts = model.prompts([[row.text] for row in race.rows["evidence"]])
        shapes = tensor_shapes(model.checkpoint.json("config.json"))
        multiplied = sum(math.prod(shape) for name, shape in shapes.items() if "_proj." in name)
        share = 2 * multiplied * len(pack(model, prompts).ids) / race.seconds / matmul_rate(device)
        yield title, f"{share:.0%} of the matmul rate", "85%"


def vlm(preset: str, weights: Path, table: Path, device: torch.device, precisions: list[str]) -> Iterator[Line]:
    for precision in precisions:
        title = f"{preset}, all inputs, {precision}"
        if problem := obstacle(precision, device):
            yield title, f"skipped: {problem}", ""
            continue
        race = Race(title, preset, table, [], {"weights": weights, "precision": precision}).run()
        ratio = fastest(race.peers()) / race.seconds
        if precision in ("int8", "fp8"):
            yield title, f"{ratio:.2f}× the peer's bf16", "2.8×" if precision == "fp8" else ""
        else:
            yield title, f"{ratio:.2f}× the peer", "2×"
        if precision == "nf4":
            yield title, f"{race.one_at_a_time() / race.seconds:.1f}× one row at a time", "12×"


def images(weights: Path, table: Path, device: torch.device, precisions: list[str]) -> Iterator[Line]:
    race = Race("siglip", "siglip", table, ["claim_image"], {"weights": weights, "backend": "torch"}).run()
    peer = Loop(race.settings, device)
    ready = peer.prepare(race.rows["claim_image"][:64]).to(device)
    with torch.inference_mode():
        rate = len(ready["pixel_values"]) * calls_a_second(lambda: peer.forward(ready), device, 20)
    yield "siglip, from JPEG files", f"{race.count / race.seconds / rate:.0%} of its rate on ready tensors", "90%"


JOBS = {  # by preset: what to run, and on how many rows
    "mistral": (text, 3000),
    "siglip": (images, 4000),
    "idefics2": (partial(vlm, "idefics2"), 500),
    "qwen-vl": (partial(vlm, "qwen-vl"), 500),
}
PRECISIONS = ["nf4", "bf16", "int8", "fp8"]


def lines(options: argparse.Namespace, device: torch.device) -> Iterator[Line]:
    """Layers are compiled, as they are in a job of a real dataset's size. That time counts as loading."""
    if device.type == "cuda" and not transformers.utils.is_flash_attn_2_available():
        yield "the peers", "flash-attn is not installed, so they pad their batches", ""
    for preset in options.only:
        job, rows = JOBS[preset]
        with tempfile.TemporaryDirectory() as folder, compiling(True):
            table = mocheg_like(Path(folder, "rows"), options.rows or (6 if options.tiny else rows))
            weights = write_checkpoint(preset, Path(folder, preset), options.tiny)
            yield from job(weights, table, device, options.precisions)
        release_memory()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tiny", "--quick", action="store_true", help="tiny models, which a CPU can run")
    options = parser.parse_args(argv)
    device = choose_device()
    if not (options.tiny or device.type == "cuda"):
        print("Skipped the GPU comparison: true shapes need a CUDA device. --tiny runs on the CPU.")
        return
    report(lines(options, device), ["Work", "Measured", "Target"])


if __name__ == "__main__":
    main()
