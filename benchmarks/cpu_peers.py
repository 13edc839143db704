"""fstore beside OpenVINO, CTranslate2 and sentence-transformers on a CPU.

The first run also installs the peers and converts the models, into build/cpu-peers, where later runs find them.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks import cpu_contenders as contenders
from benchmarks.cpu_contenders import FOLDER, Result, Work
from benchmarks.processes import elsewhere, is_limited_to_avx2

# Installed without their dependencies, which would bring openvino-telemetry. The rest are fstore's own.
PACKAGES = ["openvino==2026.5.1", "nncf==3.5.0", "ctranslate2==4.9.5", "pydot==4.0.1", "pyparsing"]
COUNTS = {"queries": 1024, "paragraphs": 96, "evidence": 64, "photos": 12}
WORD_COUNTS = {"queries": (6, 20), "paragraphs": (60, 160), "evidence": (10, 60)}
PHRASES = (
    "the river rose in the night and by morning the old bridge was closed to all traffic while people from the town "
    "asked how long it would take for a new card to arrive why their payment had failed and what the doctor could say "
    "about a study of children who were given two doses before winter"
)


def install_peers() -> None:
    site = FOLDER / "site"
    record = site / "packages.txt"
    if not (record.exists() and record.read_text().split() == PACKAGES):
        options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--target", str(site)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *PACKAGES], check=True)
        record.write_text("\n".join(PACKAGES))
    sys.path.append(str(site))  # the contenders' processes inherit it


def generated(kind: str, count: int, scratch: Path) -> list:
    if kind == "photos":
        return elsewhere(contenders.write_photos, scratch, count)
    rng = random.Random(0)
    return [" ".join(rng.choices(PHRASES.split(), k=rng.randint(*WORD_COUNTS[kind]))) for _ in range(count)]


def sampled(source: str, kind: str, count: int) -> list:
    """Distinct cells of FILE:COLUMN."""
    name, _, column = source.rpartition(":")
    with Path(name).open(newline="", encoding="utf-8") as file:
        cells = sorted({row[column] for row in csv.DictReader(file) if row[column].strip()})
    cells = random.Random(0).sample(cells, min(count, len(cells)))
    return [Path(name).parent / cell for cell in cells] if kind == "photos" else cells


def centred_cosine(vectors: np.ndarray, exact: np.ndarray) -> float:
    """Vectors are first scaled to one length, since sentence-transformers gives them so."""

    def unit(rows: np.ndarray) -> np.ndarray:
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    centre = unit(exact).mean(0)
    return float((unit(unit(vectors) - centre) * unit(unit(exact) - centre)).sum(1).mean())


def print_table(work: Work, results: list[Result], operations: float, rate: float) -> None:
    exact = next(result for result in results if (result.name, result.precision) == (contenders.TORCH, "fp32"))
    usual = next((result for result in results if result.name == contenders.SENTENCES), None)
    lines = []
    for result in sorted(results, key=lambda result: (contenders.PRECISIONS.index(result.precision), result.name)):
        peers = [peer.seconds for peer in results if peer.precision == result.precision and not peer.is_ours]
        line = [result.name, result.precision, result.setting, f"{len(work.rows) / result.seconds:,.1f}"]
        line.append(f"{centred_cosine(result.vectors, exact.vectors):.4f}")
        line.append(f"{operations / result.seconds / rate:.0%}")
        line.append(f"{min(peers) / result.seconds:.2f}×" if peers and result.is_ours else "")
        line.append(f"{usual.seconds / result.seconds:.2f}×" if usual else "")
        lines.append(line)
    headers = ["Run", "Precision", "Setting", "Rows/s", "Centred cosine", "Of the fp32 rate", "Against the best peer"]
    print(f"\n`{work.model}`, {len(work.rows):,} {work.kind}\n")
    print(tabulate(lines, [*headers, "Against sentence-transformers"], "github", disable_numparse=True))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COUNTS, default=list(COUNTS))
    for kind in COUNTS:
        parser.add_argument(f"--{kind}", metavar="FILE:COLUMN", help="a CSV file's column; default: generated rows")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(argv)
    install_peers()
    os.environ["FSTORE_CACHE"] = str(FOLDER / "cache")
    limited = is_limited_to_avx2()
    with tempfile.TemporaryDirectory() as scratch:
        works = []
        for kind in options.only:
            count = max(2, COUNTS[kind] // 16) if options.quick else COUNTS[kind]
            source = getattr(options, kind)
            works.append(Work(kind, sampled(source, kind, count) if source else generated(kind, count, Path(scratch))))
        # ONNX Runtime picks its kernels by the processor, and has no setting that limits them.
        rate, operations, results = elsewhere(contenders.run_fstore, works, not limited)
        results += elsewhere(contenders.run_peers, works)
    print(f"A float32 matrix product reaches {rate / 1e9:,.0f} GFLOP/s{', limited to AVX2' if limited else ''}.")
    for work in works:
        print_table(work, [result for result in results if result.kind == work.kind], operations[work.kind], rate)


if __name__ == "__main__":
    main()
