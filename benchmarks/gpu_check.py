"""`make gpu-check`: the GPU tests and benchmarks, offline, on random weights at true shapes."""

import argparse
import subprocess
import sys
from importlib.util import find_spec

import torch

CORE = ["transformers", "accelerate", "lazy_loader", "xxhash", "pyarrow", "platformdirs", "tabulate", "click", "scipy"]
CORE += ["numcodecs", "psutil", "filelock", "sklearn", "joblib"]
TESTS = ["pytest", "hypothesis"]
# Name, command, and the libraries that it needs beside the core.
PARTS = [
    ("engine tests", "pytest -m gpu tests/engine tests/models", [*TESTS, "bitsandbytes", "tiktoken", "zarr"]),
    ("probe tests", "pytest -m gpu tests/probes", [*TESTS, "faiss"]),
    ("export tests", "pytest -m gpu tests/export", [*TESTS, "onnxruntime", "onnxscript"]),
    ("trios", "benchmarks.trios", ["bitsandbytes", "tiktoken"]),
    ("peers", "benchmarks.gpu", ["bitsandbytes", "tiktoken", "sentence_transformers"]),
    ("grid", "benchmarks.grid", []),
    ("knn", "benchmarks.knn", ["faiss"]),
    ("onnx", "benchmarks.onnx --device cuda", ["onnxruntime", "onnxscript"]),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[name for name, _, _ in PARTS])
    options, on_card, outcomes = parser.parse_args(), torch.cuda.is_available(), {}
    print(torch.cuda.get_device_name() if on_card else "No GPU: tiny shapes on the CPU show only that each part runs.")
    for name, command, libraries in PARTS:
        if options.only and name not in options.only:
            continue
        if absent := [library for library in CORE + libraries if not find_spec(library)]:
            outcomes[name] = f"skipped: {', '.join(absent)} not installed"
        elif command.startswith("pytest") and not on_card:
            outcomes[name] = "skipped: no GPU"
        else:
            print(f"\n## {name}\n", flush=True)
            words = command if on_card else command.replace("--device cuda", "--tiny") + " --quick"
            outcomes[name] = "FAILED" if subprocess.run([sys.executable, "-m", *words.split()]).returncode else "ran"
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
