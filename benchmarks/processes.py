"""Whole commands, each timed in a fresh process."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# Each library reads its limit as it starts. OpenVINO and CTranslate2 multiply with oneDNN and MKL too.
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
}


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the peak resident size, with mapped files
    printed: str


def is_limited_to_avx2() -> bool:
    return AVX2.items() <= os.environ.items()


def python(folder: Path, *arguments: str) -> Cost:
    """Run in `folder`, with a store and a cache of its own."""
    environment = os.environ | {"FSTORE_CACHE": str(folder / "cache"), "FSTORE_STORE": "store"}
    with tempfile.TemporaryFile("w+") as printed:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=printed)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise SystemExit(f"{' '.join(arguments)} failed")
        printed.seek(0)
        return Cost(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), printed.read())


def fstore(folder: Path, command: str) -> Cost:
    return python(folder, "-m", "featurestore", *command.split())


def in_turn(folder: Path, commands: Iterable[str]) -> list[Cost]:
    """Run commands in order. RUN stands for the run that the latest one with `--json` printed."""
    costs = []
    run = ""
    for command in commands:
        cost = fstore(folder, command.replace("RUN", run))
        costs.append(cost)
        print(f"{command}: {cost.seconds:.1f} s, {cost.gigabytes:.2f} GB", file=sys.stderr)
        if "--json" in command.split():
            run = json.loads(cost.printed)[0]["run"]
    return costs


def elsewhere(task: Callable[..., Any], *arguments: Any) -> Any:
    """Call `task` in a fresh process. This one stays small, since a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(task, *arguments).result()
