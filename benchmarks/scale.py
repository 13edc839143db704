"""Time and peak memory of the commands that move vectors, as a table grows tenfold to a million rows."""

import argparse
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks.generated import write_flat_model, write_table
from benchmarks.processes import Cost, elsewhere, fstore

MOST_GB = 2
MOST_RERUN_SECONDS = 10
UNCHANGED = "materialize, unchanged"


def run_steps(folder: Path, rows: int, suffix: str) -> dict[str, Cost]:
    write_table(folder / "rows.csv", rows)
    write_table(folder / "edited.csv", rows, edit_every=100)
    materialize = "materialize --model ../flat --precision fp32"
    steps = {
        "dataset add": "dataset add rows rows.csv",
        "materialize": materialize,
        UNCHANGED: materialize,
        "verify": "verify",
        "dataset add, 1% changed": "dataset add rows edited.csv",
        "materialize, 1% changed": materialize,
        "dump": f"dump flat:claim --out vectors.{suffix}",
        "import": f"import theirs:claim vectors.{suffix}",
    }
    return {name: fstore(folder, command) for name, command in steps.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--format", choices=["npz", "parquet"], default="npz", help="what dump writes and import reads")
    parser.add_argument("--folder", help="where to work; a million rows take about 17 GB")
    options = parser.parse_args(argv)
    sizes = (200, 2_000) if options.quick else (100_000, 1_000_000)
    runs = []
    lines = []
    with tempfile.TemporaryDirectory(dir=options.folder) as home:
        elsewhere(write_flat_model, Path(home, "flat"))
        for rows in sizes:
            with tempfile.TemporaryDirectory(dir=home) as folder:
                runs.append(run_steps(Path(folder).resolve(), rows, options.format))
    for step, few in runs[0].items():
        many = runs[1][step]
        growth = many.seconds / few.seconds
        in_time = step != UNCHANGED or many.seconds < MOST_RERUN_SECONDS
        met = growth <= 10 and many.gigabytes < MOST_GB and in_time
        lines.append((step, few.seconds, many.seconds, growth, many.gigabytes, "met" if met else "missed"))
    headers = ["Command", *(f"{rows:,} rows, s" for rows in sizes), "Growth", "Peak, GB", "Targets"]
    print(tabulate(lines, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
