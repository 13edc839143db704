"""fstore dataset add | list | show"""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import featurestore
from featurestore.cli.common import emit, json_option, store_option, table
from featurestore.cli.results import TASK_CHOICE
from featurestore.cli.root import fstore

if TYPE_CHECKING:
    from featurestore.datasets import Dataset

_SHOWN_CLASSES = 12
_SHOWN_COLUMNS = 8
_SPECIAL_LABELS = {"[]": "(none applies)", "": "(unlabelled)"}


@fstore.group()
def dataset() -> None:
    """Add tables of text and images, and look at them."""


@dataset.command()
@click.argument("name")
@click.argument("sources", nargs=-1, required=True, metavar="[SPLIT=]PATH...")
@click.option("--id", metavar="COLUMN", help="Unique within a split.  [default: made from each row's content]")
@click.option("--split", metavar="COLUMN", help="[default: a stratified split, near 70/15/15]")
@click.option("--label", multiple=True, metavar="COLUMN", help="What to predict. Repeat it for several 0/1 columns.")
@click.option(
    "--task",
    type=TASK_CHOICE,
    help="One class a row, several labels, or a number.  [default: detected]",
)
@click.option(
    "--label-case", type=click.Choice(["keep", "merge"]), help="Whether A and a are two classes.  [default: detected]"
)
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The mark in numbers.  [default: detected]")
@click.option("--group", metavar="COLUMN", help="Rows that must stay in one split.")
@click.option("--text", multiple=True, metavar="COLUMN", help="A text column. Repeat it for several.")
@click.option("--image", multiple=True, metavar="COLUMN", help="An image column. Repeat it for several.")
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column not to store. Repeat it for several.")
@click.option("--append", is_flag=True, help="Add these rows to those that the dataset has.")
@click.option("--resplit", is_flag=True, help="Divide the rows anew, whatever splits they had before.")
@click.option("--sample", type=click.IntRange(min=1), metavar="N", help="Keep a stratified sample of N rows.")
@click.option(
    "--format",
    metavar="NAME",
    help="mocheg, factify2 or an installed reader; csv, json, parquet or xlsx for a misnamed file.",
)
@click.option("--download", is_flag=True, help="Fetch the images that are http(s) URLs.")
@click.option("--image-folder", metavar="DIR", help="Where the images are.  [default: the table's folder]")
@click.option("--separator", metavar="CHARACTER", help="Or comma, tab, semicolon, pipe.  [default: detected]")
@click.option("--encoding", metavar="NAME", help="Of a text file.  [default: UTF-8]")
@click.option("--header-row", type=click.IntRange(min=1), metavar="N", help="The header's line.  [default: detected]")
@click.option("--sheet", metavar="NAME", help="Of a workbook that has several.")
@click.option("--no-quotes", "quotes", flag_value=False, default=True, help='Read " as an ordinary character.')
@store_option
@json_option
def add(name: str, sources: tuple[str, ...], store: str, as_json: bool, **options: Any) -> None:
    """Copy a table into the store, as the next version of NAME.

    PATH is a CSV, TSV, JSON Lines, JSON, Parquet or .xlsx file, also in a .gz or .zip; a folder of images, in class
    subfolders or with a metadata.csv; a folder from Hugging Face's save_to_disk; or a hub dataset's ORG/NAME.
    Columns keep the roles that they had in the last version, or else are detected. Give '' for no column.
    The other columns are kept, for --target, --by and --where, and are never inputs.

    \b
      fstore dataset add claims claims.csv
      fstore dataset add claims train=a.csv test=b.csv
      fstore dataset add mocheg mocheg/ --format mocheg
    """
    added = featurestore.open(store).add_dataset(name, _by_split(sources), **options)
    change = added.change
    title = f"{added.dataset.name} v{added.dataset.version}"
    counts = f"{change.added:,} rows added, {change.changed:,} changed, {change.removed:,} removed"
    headline = f"{title}: {counts if added.new_version else 'unchanged'}."
    result = _summary(added.dataset) | asdict(change) | {"new_version": added.new_version}
    emit(as_json, result, lambda: f"{headline}\n\n{_details(added.dataset)}")


@dataset.command("list")
@store_option
@json_option
def list_datasets(store: str, as_json: bool) -> None:
    """List the store's datasets."""
    opened = featurestore.open(store)
    found = [opened.dataset(name) for name in opened.datasets()]
    rows = [(one.name, f"v{one.version}", _sizes(one), _task(one), ", ".join(one.roles.content)) for one in found]
    listing = table(["dataset", "version", "rows", "task", "columns"], rows)
    empty = f"{store} holds no dataset. Add one with `fstore dataset add NAME FILE`."
    emit(as_json, [_summary(one) for one in found], lambda: listing if found else empty)


@dataset.command()
@click.argument("name", required=False, metavar="[NAME[@REF]]")
@click.option("--rows", default=3, show_default=True, type=click.IntRange(min=0), help="First rows to show per split.")
@store_option
@json_option
def show(name: str | None, rows: int, store: str, as_json: bool) -> None:
    """Show a dataset's columns, splits, inputs and first rows. REF is a version, such as v2, or a tag."""
    plain, _, ref = (name or "").partition("@")
    found = featurestore.open(store).dataset(plain or None, ref or None)
    first = [row for split in found.splits for row in found.head(split, rows)] if rows else []
    sections = [f"{found.name} v{found.version}", _details(found)]
    if first:
        cells = [[_truncated(_text(cell), name in found.image_columns) for name, cell in row.items()] for row in first]
        sections.append(table(list(first[0]), cells))
    emit(as_json, _summary(found) | {"first_rows": first}, lambda: "\n\n".join(sections))


def _by_split(words: tuple[str, ...]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for word in words:
        split, equals, path = word.partition("=")
        if not equals or Path(word).exists():
            split = ""
            path = word
        if not path:
            raise click.UsageError(f"{word!r} names no file. Write [SPLIT=]PATH.")
        sources.setdefault(split, []).append(path)
    return sources


def _summary(found: "Dataset") -> dict[str, Any]:
    return {
        "name": found.name,
        "version": found.version,
        "rows": sum(map(found.size, found.splits)),
        "splits": {split: found.size(split) for split in found.splits},
        "task": found.task,
        "classes": found.classes,
        "columns": found.column_names,
        "labels": {split: found.label_counts(split) for split in found.splits},
        "roles": found.roles.describe()["roles"],
        "label_columns": found.roles.label_columns,
        "inputs": found.inputs,
        "usable": {name: {split: found.usable(name, split) for split in found.splits} for name in found.inputs},
        "left_out": found.left_out,
    }


def _sizes(found: "Dataset") -> str:
    return ", ".join(f"{split} {found.size(split):,}" for split in found.splits)


def _task(found: "Dataset") -> str:
    if not any(map(found.labelled, found.splits)):
        return "(no labels)"
    if found.task == "regression":
        return "regression"
    count = f"{len(found.classes):,}"
    return f"multilabel ({count} labels)" if found.task == "multilabel" else f"classes ({count})"


def _names(columns: Sequence[str]) -> str:
    more = f", and {len(columns) - _SHOWN_COLUMNS:,} more" if len(columns) > _SHOWN_COLUMNS else ""
    return ", ".join(columns[:_SHOWN_COLUMNS]) + more


def _text(cell: str | float | list[str] | None) -> str:
    if isinstance(cell, list):
        return " | ".join(cell) or _SPECIAL_LABELS["[]"]
    return "" if cell is None else str(cell)


def _details(found: "Dataset") -> str:
    roles = found.roles
    splits = found.splits
    columns = [
        ("id", roles.id or "(from each row's content)"),
        ("split", roles.split or "(no column)"),
        ("label", _names(roles.label_columns) or "(none; name one with --label)"),
        ("task", _task(found)),
        ("group", roles.group or "(none)"),
        ("text", ", ".join(roles.text) or "(none)"),
        ("image", ", ".join(roles.image) or "(none)"),
    ]
    if kept := [column for column in roles.kept if column not in roles.indicators]:
        columns.append(("kept", _names(kept)))
    inputs = [
        (name, ", ".join(parts), *(f"{found.usable(name, split):,}" for split in splits))
        for name, parts in found.inputs.items()
    ]
    sections = [table(["role", "column"], columns), _label_table(found), table(["input", "shows", *splits], inputs)]
    if found.left_out:
        skipped = [(each["split"], each["label"], each["reason"], f"{each['rows']:,}") for each in found.left_out]
        sections.append(table(["skipped in", "label", "reason", "rows"], skipped))
    return "\n\n".join(sections)


def _label_table(found: "Dataset") -> str:
    counts = [found.label_counts(split) for split in found.splits]
    present = {label for split in counts for label in split}
    labels = list(found.classes[:_SHOWN_CLASSES])
    if found.task == "regression":
        labels = sorted(filter(None, present), key=lambda bounds: float(bounds.split()[0]))
    names = {label: label for label in labels}
    names |= {label: name for label, name in _SPECIAL_LABELS.items() if label in present - set(found.classes)}
    rows = [[name, *(f"{split.get(label, 0):,}" for split in counts)] for label, name in names.items()]
    if (more := len(found.classes) - _SHOWN_CLASSES) > 0:
        rows.append([f"({more:,} more {'classes' if found.task == 'classes' else 'labels'})", *[""] * len(counts)])
    return table(["label", *found.splits], [*rows, ["all rows", *(f"{found.size(split):,}" for split in found.splits)]])


def _truncated(cell: str, keep_end: bool, width: int = 36) -> str:
    if len(cell) <= width:
        return cell
    return "…" + cell[1 - width :] if keep_end else cell[: width - 1] + "…"
