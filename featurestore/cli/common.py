"""Options and output that the commands share."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

import click

from featurestore.util.plain_text import printable

store_option = click.option(
    "--store",
    envvar="FSTORE_STORE",
    default="store",
    show_default=True,
    show_envvar=True,
    metavar="PATH",
    help="A folder, or s3://bucket/prefix.",
)
dataset_option = click.option("--dataset", metavar="NAME", help="Needed when the store holds several.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
device_option = click.option("--device", metavar="DEVICE", help="cpu, mps, cuda or cuda:N.  [default: the best here]")


def emit(as_json: bool, result: Any, text: Callable[[], str]) -> None:
    """Print a command's result: as JSON, or as the text that `text` makes."""
    click.echo(json.dumps(result, indent=2, default=_plain) if as_json else text())


def first_few(names: list[str], most: int = 6) -> str:
    """A list for one cell of a table, with the count of those that don't fit."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. Cells stay as they are typed, with control characters made harmless."""
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, [printable(header) for header in headers], disable_numparse=True)


def _plain(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, PurePath):
        return str(value)
    return value.tolist()  # NumPy arrays and scalars
