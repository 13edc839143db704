"""One reader per kind of file, each giving a Source. Other packages add theirs through entry points."""

import glob
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurestore.datasets.readers import delimited, factify2, folders, json_rows, memory, mocheg, parquet, xlsx
from featurestore.datasets.readers.source import ReadOptions, Source
from featurestore.errors import InputError, reason_of, suggest
from featurestore.util.names import split_name

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Sources = Paths | Mapping[str, Any] | Any  # or whatever pyarrow.table takes
Reader = Callable[[Path, ReadOptions], Source]

ENTRY_POINTS = "fstore.readers"
PUBLISHED: dict[str, Reader] = {"mocheg": mocheg.read, "factify2": factify2.read}
_BY_FORMAT: dict[str, Reader] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "json": json_rows.read,
    "jsonl": json_rows.read,
    "ndjson": json_rows.read,
    "parquet": parquet.read,
    "pq": parquet.read,
    "xlsx": xlsx.read,
    "xlsm": xlsx.read,
}
_NOT_TEXT = {"gz", "zip", "bz2", "xz", "zst", "tar", "xls", "ods", "numbers", "arrow", "feather", "npy", "npz", "pkl"}


def located(sources: Sources) -> list[tuple[str | None, Path | pa.Table]]:
    """Each file, folder or table with the split that it was given for. In a mapping, the key "" gives none."""
    named = sources if isinstance(sources, Mapping) and not memory.holds_columns(sources) else {"": sources}
    found = [(split_name(split) if split else None, path) for split, paths in named.items() for path in _paths(paths)]
    if not found:
        raise InputError("No table was given. Name a file or a folder.")
    return found


def open_source(path: Path | pa.Table, split: str | None, format: str | None, options: ReadOptions) -> Source:
    """Open a file, a folder or a table in memory. Its reader is that of `format`, or else of the file's ending."""
    _check_encoding(options.encoding)
    if format and not _find_reader(format):
        known = [*PUBLISHED, *_BY_FORMAT, *sorted(entry_points(group=ENTRY_POINTS).names)]
        raise InputError(f"There is no format {format!r}. {suggest(format, known)}")
    source = _read_path(path, format, options) if isinstance(path, Path) else memory.read(path, options)
    source.split = split
    return source


def _read_path(path: Path, format: str | None, options: ReadOptions) -> Source:
    if path.is_dir() and (not format or format in _BY_FORMAT):
        return folders.read(path)
    kind = format or path.suffix.lower().removeprefix(".")
    if reader := _find_reader(kind):
        return reader(path, options)
    if kind in _NOT_TEXT:
        raise InputError(f"{path} can't be read as it is. Unpack it, or save it as CSV, JSON, Parquet or .xlsx.")
    return delimited.read(path, options)


def _find_reader(format: str) -> Reader | None:
    """A format's reader. Ours come first, so that installing a package never changes how a CSV file is read."""
    if reader := (PUBLISHED | _BY_FORMAT).get(format):
        return reader
    entries = {entry.value: entry for entry in entry_points(group=ENTRY_POINTS, name=format)}
    if len(entries) > 1:
        raise InputError(f"Several packages read {format!r}: {', '.join(sorted(entries))}. Uninstall all but one.")
    if not entries:
        return None
    [entry] = entries.values()
    try:
        return entry.load()
    except Exception as error:  # importing another package can raise anything
        raise InputError(
            f"The reader of {format!r}, {entry.value}, can't be loaded: {reason_of(error)}. Reinstall its package."
        ) from error


def _paths(paths: Any) -> Iterator[Path | pa.Table]:
    several = isinstance(paths, list | tuple | set | Iterator)
    for typed in paths if several else [paths]:
        if not isinstance(typed, str | os.PathLike):
            yield memory.to_table(typed)
            continue
        path = Path(typed).expanduser()
        matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]  # noqa: PTH207
        if not matches or not str(typed):
            raise InputError(f"There is no file or folder {str(typed)!r}. Check the path.")
        for match in matches:
            if not (match.is_file() or match.is_dir()):
                raise InputError(f"{match} is not a plain file, and a table is read more than once. Save it to a file.")
            yield match


def _check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise InputError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from error
