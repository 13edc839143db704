"""What the readers of published fact-checking datasets share."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from featurestore.datasets.readers import delimited
from featurestore.datasets.readers.source import ReadOptions
from featurestore.datasets.roles import Roles
from featurestore.errors import InputError, suggest

COLUMNS = ("id", "split", "label", "claim", "evidence", "claim_image", "evidence_image")
ROLES = Roles(id="id", split="split", label="label", group="", text=COLUMNS[3:5], image=COLUMNS[5:])


def find_root(folder: Path, marker: str, format: str) -> Path:
    """The folder itself, or the one folder inside it that an archive unpacked to."""
    for pattern in (marker, f"*/{marker}"):
        roots = {match.parents[marker.count("/")] for match in folder.glob(pattern)}
        if len(roots) == 1:
            return roots.pop()
    raise InputError(f"{folder} is not laid out as {format}: it has no {marker}. Give the folder that holds it.")


def named_cells(path: Path, columns: Sequence[str], options: ReadOptions) -> Iterator[list[str]]:
    """The rows of a text table, with only some columns."""
    source = delimited.read(path, options)
    for column in columns:
        if column not in source.columns:
            raise InputError(f"{path} has no column {column!r}. {suggest(column, source.columns)}")
    indices = [source.columns.index(column) for column in columns]
    return ([str(row[index]) for index in indices] for batch in source.batches for row in batch)


def paper_label(path: Path, typed: str, labels: Mapping[str, str]) -> str:
    if typed.strip() and typed.strip().lower() not in labels:
        raise InputError(f"{path} has the unknown label {typed[:80]!r}. {suggest(typed.lower(), labels)}")
    return labels.get(typed.strip().lower(), "")
