"""`materialize` beside a tuned transformers loop and sentence-transformers. The small presets have real weights."""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import transformers
from tabulate import tabulate

from benchmarks.peers import Loop, SentenceTransformers, UnpaddedSentences
from benchmarks.race import Race, fastest, note
from benchmarks.trios import mocheg_like
from featurestore.models.precision import native_precision
from tests.checkpoints.true_shapes import write_checkpoint

GROUPS = ["vlm", "text", "single", "large"]
TEXTS = ["claim", "evidence", "mm_text"]
# Model, input, and rows: each is one input with no repeats.
SINGLE = [
    ("smolvlm", "claim_image", 32),
    ("smolvlm", "claim", 230),
    ("smollm2", "evidence", 400),
    ("siglip-base", "claim_image", 160),
    ("siglip-base", "claim", 230),
    ("siglip", "claim_image", 8),
    ("siglip", "claim", 64),
    ("minilm", "evidence", 1600),
]
# The presets that a CPU can time only with few layers. Each has its rows of claims, and of photos.
LARGE = {"mistral": (150, 0), "gemma": (200, 0), "qwen-7b": (150, 0), "vit-bigg": (0, 60), "qwen-vl": (100, 8)}
LARGE |= {"idefics2": (100, 16), "paligemma": (200, 8), "llava": (100, 8), "qwen2.5-vl": (100, 8)}
LAYERS = 2


def distinct_rows(table: Path, column: str, count: int, out: Path) -> Path:
    with table.open(newline="", encoding="utf-8") as file:
        cells = [cell for cell in dict.fromkeys(row[column] for row in csv.DictReader(file)) if cell.strip()][:count]
    with out.open("w", newline="", encoding="utf-8") as file:
        cells = [str(table.parent.resolve() / cell) for cell in cells] if column.endswith("image") else cells
        csv.writer(file).writerows([(column, "split"), *((cell, "train") for cell in cells)])
    return out


def first_rows(table: Path, count: int | None, out: Path) -> Path:
    """The start of a table, as one split."""
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(islice(csv.DictReader(file), count))
    with out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0] | {"split": ""}))
        writer.writeheader()
        for row in rows:
            photos = {name: table.parent.resolve() / cell for name, cell in row.items() if name.endswith("image")}
            writer.writerow(row | photos | {"split": "train"})
    return out


def races(group: str, options: argparse.Namespace, scratch: Path) -> Iterator[Race]:
    flags = {"precision": options.precision, "device": options.device}

    def wanted(model: str) -> bool:
        return not options.models or model in options.models

    def generated(rows: int) -> Path:
        return mocheg_like(tempfile.mkdtemp(dir=scratch), 4 if options.quick else rows, seed=1)

    def start_of(table: Path) -> Path:
        return first_rows(table, options.rows, scratch / "start.csv")

    def alone(model: str, column: str, count: int, real: Path | None, **more) -> Race:
        made = count // 8 if column == "evidence" else count  # generated evidence is that much longer than HealthVer's
        table = distinct_rows(real or generated(made), column, count, scratch / f"{model}-{column}.csv")
        return Race(f"`{model}`, {column} alone", model, table, [column], flags | more)

    if group == "vlm":
        table = start_of(options.verite) if options.verite else generated(8)
        yield Race("`smolvlm`, all inputs", "smolvlm", table, [], flags)
    elif group == "text":
        table = start_of(options.healthver) if options.healthver else generated(50)
        yield Race("`smollm2`, claim, evidence and mm_text", "smollm2", table, TEXTS, flags)
        yield Race("The same, repeats removed for the peers", "smollm2", table, TEXTS, flags, distinct=True)
    elif group == "single":
        for model, column, count in SINGLE:
            if wanted(model):
                yield alone(model, column, count, options.verite if column.endswith("image") else options.healthver)
    else:
        for model in filter(wanted, LARGE):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                more = {"weights": write_checkpoint(model, folder, options.quick, LAYERS)}
                more["precision"] = options.precision or native_precision(options.device)
                for column, count in zip(("claim", "claim_image"), LARGE[model], strict=True):
                    if count:  # their tokenizers know only the generated words
                        yield alone(model, column, count, options.verite if column.endswith("image") else None, **more)


def line(race: Race) -> list:
    timings = race.run().peers()
    cells = [race.title, race.count, race.settings.recipe.precision, race.load_seconds, race.seconds]
    cells += [timings.get(kind.name, "") for kind in (Loop, SentenceTransformers)]
    cells += [f"{fastest(timings) / race.seconds:.2f}×"]
    if race.model.startswith("siglip") and race.inputs == ["claim"]:
        cells[-1] += f" ({fastest(race.peers([UnpaddedSentences])) / race.seconds:.2f}× unpadded)"
    note(" | ".join(map(str, cells)))
    return cells


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verite", type=Path, help="a CSV file of claims and photos; default: generated rows")
    parser.add_argument("--healthver", type=Path, help="a CSV file of claims and evidence; default: generated rows")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--models", nargs="+", help="of single and large, only these presets")
    parser.add_argument("--rows", type=int, help="of vlm and text, only the first so many of the file")
    parser.add_argument("--precision")
    parser.add_argument("--device")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        lines = [line(race) for group in options.only for race in races(group, options, Path(scratch))]
    headers = ["Work", "Rows", "Precision", "Load, s", "fstore, s", "Loop, s", "sentence-transformers, s", "Ratio"]
    print(tabulate(lines, headers, "github", floatfmt=".1f", intfmt=","))
    print("\nA time in brackets is estimated from that peer's tuning, since the other peer was faster.")


if __name__ == "__main__":
    main()
