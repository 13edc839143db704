"""Printing a benchmark's figures, and keeping them in a JSON file as they come, so that a stopped run loses none."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

FILE_VARIABLE = "FSTORE_FIGURES"


def report(lines: Iterable[Sequence], headers: Sequence[str], **formats) -> None:
    """Print a table. If the variable names a file, each line is added to it as soon as it is measured."""
    table = []
    for line in lines:
        table.append(line)
        keep(dict(zip(headers, line, strict=True)))
    print(tabulate(table, headers, "github", **formats))


def keep(figures: dict) -> None:
    if name := os.environ.get(FILE_VARIABLE):
        file = Path(name)
        kept = json.loads(file.read_text()) if file.exists() else []
        file.write_text(json.dumps([*kept, figures], indent=2, default=float))
