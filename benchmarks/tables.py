"""`dataset add` as tables grow, beside a bare CSV to Parquet copy in Arrow; and the check that a rerun makes."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.generated import FILES_PER_FOLDER, photo_path
from benchmarks.processes import fstore, python

COPY = "import pyarrow.csv as c, pyarrow.parquet as p; p.write_table(c.read_csv('rows.csv'), 'copy.parquet')"
RECHECK = "import featurestore; featurestore.open('store').dataset().with_fresh_images()"


def write_table(folder: Path, rows: int, images: int) -> None:
    """Rows of a 12-word claim, 60 words of evidence and an image path, with no split column."""
    random = np.random.default_rng(0)
    words = [f"word{number}" for number in range(5000)]
    phrases = [" ".join(random.choice(words, 12)) for _ in range(1009)]
    paths = [photo_path(number) for number in range(images)]
    for number, path in enumerate(paths):
        if number % FILES_PER_FOLDER == 0:
            (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text(path)  # only digested, never decoded
    with (folder / "rows.csv").open("w") as file:
        file.write("id,label,claim,evidence,claim_image\n")
        for row in range(rows):
            claim, *evidence = (phrases[row * step % len(phrases)] for step in range(1, 7))
            file.write(f"{row},class{row % 3},{claim} {row},{' '.join(evidence)} {row},{paths[row % images]}\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rows-per-image", type=int, default=5, help="1 gives every row a file of its own")
    options = parser.parse_args(argv)
    lines = []
    for rows in (2_000,) if options.quick else (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            images = rows // options.rows_per_image
            write_table(folder, rows, images)
            add = fstore(folder, "dataset add rows rows.csv")
            copy = python(folder, "-c", COPY)
            recheck = python(folder, "-c", RECHECK)
        lines.append((rows, images, *add[:2], *copy[:2], add.seconds / copy.seconds, recheck.seconds))
    headers = ("Rows", "Images", "add, s", "add, GB", "Bare copy, s", "Bare copy, GB", "Ratio", "Recheck, s")
    print(tabulate(lines, headers, tablefmt="github", floatfmt=".2f", intfmt=","))


if __name__ == "__main__":
    main()
