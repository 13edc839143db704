"""`materialize` beside a tuned transformers loop and sentence-transformers, on real weights."""

import argparse
import csv
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.race import Race
from benchmarks.trios import mocheg_like

TEXTS = ["claim", "evidence", "mm_text"]
# Model, input, and rows: each is one input with no repeats.
SINGLE = [
    ("smolvlm", "claim_image", 32),
    ("smolvlm", "claim", 600),
    ("smollm2", "evidence", 400),
    ("siglip-base", "claim_image", 160),
    ("siglip-base", "claim", 400),
    ("siglip", "claim_image", 8),
    ("minilm", "evidence", 2000),
]


def distinct_rows(table: Path, column: str, count: int, out: Path) -> Path:
    with table.open(newline="", encoding="utf-8") as file:
        cells = [cell for cell in dict.fromkeys(row[column] for row in csv.DictReader(file)) if cell.strip()][:count]
    with out.open("w", newline="", encoding="utf-8") as file:
        cells = [str(table.parent.resolve() / cell) for cell in cells] if column.endswith("image") else cells
        csv.writer(file).writerows([(column, "split"), *((cell, "train") for cell in cells)])
    return out


def races(options: argparse.Namespace, scratch: Path) -> dict[str, list[Race]]:
    photos = options.verite or mocheg_like(scratch / "photos", 4 if options.quick else 40, seed=1)
    texts = options.healthver or mocheg_like(scratch / "texts", 4 if options.quick else 100, seed=2)
    flags = {"precision": options.precision, "device": options.device}
    singles = []
    for model, column, count in SINGLE:
        source = photos if column.endswith("image") else texts
        table = distinct_rows(source, column, count, scratch / f"{model}-{column}.csv")
        singles.append(Race(f"`{model}`, {column} alone", model, table, [column], flags))
    return {
        "vlm": [Race("`smolvlm`, all inputs", "smolvlm", photos, [], flags)],
        "text": [
            Race("`smollm2`, claim, evidence and mm_text", "smollm2", texts, TEXTS, flags),
            Race("The same, repeats removed for the peers", "smollm2", texts, TEXTS, flags, distinct=True),
        ],
        "single": singles,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verite", type=Path, help="a CSV file of claims and photos; default: generated rows")
    parser.add_argument("--healthver", type=Path, help="a CSV file of claims and evidence; default: generated rows")
    parser.add_argument("--only", nargs="+", choices=["vlm", "text", "single"], default=["vlm", "text", "single"])
    parser.add_argument("--precision")
    parser.add_argument("--device")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(argv)
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        groups = races(options, Path(scratch))
        for race in (race.run() for group in options.only for race in groups[group]):
            peers = race.peers().values()
            ratio = min(peer.seconds for peer in peers if peer.whole) / race.seconds
            precision = race.settings.recipe.precision
            lines.append([race.title, race.count, precision, race.load_seconds, race.seconds, *peers, f"{ratio:.2f}×"])
    headers = ["Work", "Rows", "Precision", "Load, s", "fstore, s", "Loop, s", "sentence-transformers, s", "Ratio"]
    print(tabulate(lines, headers, "github", floatfmt=".1f", intfmt=","))
    print("\nA time in brackets is estimated from that peer's tuning, since the other peer was faster.")


if __name__ == "__main__":
    main()
