"""`make gpu-check`: the GPU tests and benchmarks, offline, on random weights at true shapes."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.figures import FILE_VARIABLE, keep
from featurestore.util.runtimes.devices import choose_device, device_name


class Part(NamedTuple):
    command: str
    needs: tuple[str, ...] = ()  # beside what every part needs
    minutes: int = 8


LARGE = ("bitsandbytes", "tiktoken")
PEERS = (*LARGE, "sentence_transformers")
EXPORT = ("onnxruntime", "onnxscript")
# Between them, the test parts run every test that is marked `gpu`.
TEST_FOLDERS = {"engine": LARGE, "generative": (*LARGE, "peft"), "export": EXPORT}
OTHER_TESTS = " ".join(f"--ignore tests/{folder}" for folder in TEST_FOLDERS)
PARTS = {
    "verdict": Part("benchmarks.verdict", LARGE, minutes=5),
    **{f"tests-{folder}": Part(f"pytest -m gpu tests/{folder}", needs) for folder, needs in TEST_FOLDERS.items()},
    "tests-other": Part(f"pytest -m gpu {OTHER_TESTS}", ("faiss",)),
    **{f"trio-{trio}": Part(f"benchmarks.trios --trio {trio}", LARGE) for trio in ("qwen", "idefics2", "paligemma")},
    **{
        f"{preset}-{precision}": Part(f"benchmarks.gpu --only {preset} --precisions {precision}", PEERS)
        for preset in ("qwen-vl", "idefics2", "mistral")
        for precision in (("nf4", "bf16") if preset == "mistral" else ("nf4", "bf16", "int8", "fp8"))
    },
    "siglip": Part("benchmarks.gpu --only siglip"),
    "grid": Part("benchmarks.grid --epochs 2"),
    "knn": Part("benchmarks.knn --device cuda", ("faiss",)),
    "export-siglip": Part("benchmarks.onnx --device cuda --only siglip", EXPORT),
    "export-vit-bigg": Part("benchmarks.onnx --device cuda --only vit-bigg", EXPORT),
}


def arguments(part: Part, on_card: bool) -> list[str]:
    """Without a card, tests are only collected, and benchmarks run at tiny shapes."""
    command = part.command
    if not on_card and command.startswith("pytest"):
        command += " --collect-only -qq"
    elif not on_card:
        command = command.replace("onnx ", "onnx --tiny ").replace("--device cuda", "--device cpu") + " --quick"
    return [sys.executable, "-m", *command.split()]


def run(part: Part, on_card: bool) -> str:
    """Run a part within its time limit, and say how it went. Whatever falls short starts with a capital."""
    if missing := [library for library in part.needs if not find_spec(library)]:
        return f"NOT RUN: {', '.join(missing)} not installed; see `make gpu-wheels`"
    with subprocess.Popen(arguments(part, on_card), start_new_session=True) as process:
        try:
            status = process.wait(60 * part.minutes)
        except subprocess.TimeoutExpired:
            return f"STOPPED at its limit of {part.minutes} minutes"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its children, which hold the card
    if status:
        return "FAILED"
    return "passed" if on_card else "collected" if part.command.startswith("pytest") else "ran at tiny shapes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="gets a JSON file for each part")
    options = parser.parse_args()
    device = choose_device()
    on_card = device.type == "cuda"
    print(device_name(device) if on_card else "No GPU: tiny shapes on the CPU show only that each part runs.")
    options.out.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name in options.only:
        print(f"\n## {name}\n", flush=True)
        file = options.out.resolve() / f"{name}.json"
        file.unlink(missing_ok=True)
        started = time.perf_counter()
        # A cache of its own, so that no check is taken as passed from before. A stopped part leaves no weights behind.
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update({FILE_VARIABLE: str(file), "FSTORE_CACHE": scratch, "TMPDIR": scratch})
            keep({"device": device_name(device), "torch": torch.__version__})
            outcomes[name] = run(PARTS[name], on_card)
        keep({"outcome": outcomes[name], "seconds": round(time.perf_counter() - started)})
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), f"\nFigures: {options.out}", sep="\n")
    sys.exit(any(outcome[0].isupper() for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
