"""`make bench`: every benchmark that a CPU can run, each in a process of its own."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import AVX2

TABLES = ("verite", "healthver", "banking77", "onestop", "goemotions")


class Part(NamedTuple):
    command: str
    real_rows: Mapping[str, str] = {}  # by table: the flag that is added if it is given, with {} for its path
    avx2: bool = False


EMBEDDED = dict(verite="--verite={}", healthver="--healthver={}")
RACED = dict(
    banking77="--queries={}:text",
    onestop="--paragraphs={}:text",
    healthver="--evidence={}:evidence",
    verite="--photos={}:claim_image",
)
PARTS = [
    Part("cpu_peers", RACED),
    Part("cpu_peers", RACED, avx2=True),
    Part("embedding --only vlm --rows 60", EMBEDDED),
    Part("embedding --only vlm --rows 30 --precision fp32", EMBEDDED),
    Part("embedding --only vlm --rows 15", EMBEDDED, avx2=True),
    Part("embedding --only text --rows 600", EMBEDDED),
    Part("embedding --only single --models smolvlm smollm2 siglip-base minilm", EMBEDDED),
    Part("embedding --only single --models smollm2 --precision nf4", EMBEDDED),
    Part("embedding --only large --models mistral qwen-vl idefics2 paligemma", EMBEDDED),
    Part("early_layers"),
    Part("zero_shot", dict(healthver="--data={}")),
    Part("knn", dict(banking77="--table={}")),
    Part("search"),
    Part("multilabel", dict(goemotions="--table={}")),
    Part("many_labels"),
    Part("auto", dict(banking77="--table={}")),
    Part("grid"),
    Part("serving"),
    Part("store_read"),
    Part("scale"),
    Part("tables"),
    Part("streaming"),
    Part("commands"),
    Part("workflows"),
    Part("workers"),
    Part("coverage"),
]


def run(part: Part, tables: dict[str, Path], quick: bool) -> bool:
    words = f"benchmarks.{part.command}".split()
    title = " ".join(words) + (", limited to AVX2" if part.avx2 else "")
    words += [flag.format(tables[table]) for table, flag in part.real_rows.items() if table in tables]
    print(f"\n## {title}\n", flush=True)
    started = time.perf_counter()
    environment = os.environ | (AVX2 if part.avx2 else {})
    done = subprocess.run([sys.executable, "-m", *words, *(["--quick"] if quick else [])], env=environment)
    print(f"\nThat {'failed after' if done.returncode else 'took'} {time.perf_counter() - started:.0f} s.", flush=True)
    return done.returncode == 0


def main() -> None:
    names = list(dict.fromkeys(part.command.split()[0] for part in PARTS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--quick", action="store_true", help="sizes that show only that each part runs")
    for table in TABLES:
        parser.add_argument(f"--{table}", type=Path, metavar="FILE.csv", help="in place of generated rows")
    options = parser.parse_args()
    tables = {table: getattr(options, table) for table in TABLES if getattr(options, table)}
    if options.quick:
        print("These sizes show only that each part runs. Their times and ratios mean little.")
    chosen = [part for part in PARTS if part.command.split()[0] in options.only]
    failed = [part.command for part in chosen if not run(part, tables, options.quick)]
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


main()
