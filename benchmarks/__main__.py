"""`make bench`: every benchmark that a CPU can run on generated rows, each in a process of its own."""

import argparse
import subprocess
import sys

NAMES = [
    "embedding",
    "early_layers",
    "cpu_peers",
    "onnx",
    "zero_shot",
    "knn",
    "search",
    "multilabel",
    "auto",
    "grid",
    "store_read",
    "scale",
    "tables",
    "commands",
    "streaming",
    "serving",
]
NAMES += ["workers", "coverage"]

ALSO = {"cpu_peers": ["--avx2"]}  # flags for a second run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--quick", action="store_true", help="sizes that show only that each part runs")
options = parser.parse_args()
failed = []
if options.quick:
    print("These sizes show only that each part runs. Their times and ratios mean little.")
for name in options.only:
    for flags in ([], ALSO[name]) if name in ALSO else ([],):
        words = [f"benchmarks.{name}", *flags]
        print(f"\n## {' '.join(words)}\n", flush=True)
        command = [sys.executable, "-m", *words]
        if options.quick:
            command.append("--quick")
        if subprocess.run(command).returncode:
            failed.append(" ".join(words))
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
