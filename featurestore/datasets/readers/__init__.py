"""One reader per kind of file, each giving a Source. Other packages add theirs through entry points."""

import glob
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from featurestore.datasets.readers import archives, delimited, folders, hugging_face, json_rows, memory, parquet, xlsx
from featurestore.datasets.readers.published import factify2, mocheg
from featurestore.datasets.readers.source import Opener, ReadOptions, Source
from featurestore.errors import InputError, reason_of, suggest
from featurestore.util.names import split_name

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Sources = Paths | Mapping[str, Any] | Any  # or a table in memory
Located = tuple[str | None, Path | Opener]  # a table, and the split that all its rows go to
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


def located(sources: Sources, format: str | None = None) -> list[Located]:
    """Each table, with the split that it was given for. In a mapping, the key "" gives none."""
    named = sources if isinstance(sources, Mapping) and not memory.holds_columns(sources) else {"": sources}
    found: list[Located] = []
    for split, given in named.items():
        for one in _each(given):
            found += _tables(one, split_name(str(split)) if split else None, format)
    if not found:
        raise InputError("No table was given. Name a file or a folder.")
    return found


def open_source(path: Path | Opener, split: str | None, format: str | None, options: ReadOptions) -> Source:
    """Open a file, a folder or a table in memory. Its reader is that of `format`, or else of the file's ending."""
    _check_encoding(options.encoding)
    if format and not _find_reader(format):
        known = [*PUBLISHED, *_BY_FORMAT, *sorted(entry_points(group=ENTRY_POINTS).names)]
        raise InputError(f"There is no format {format!r}. {suggest(format, known)}")
    source = _read_path(path, format, options) if isinstance(path, Path) else path(options)
    if isinstance(path, archives.Unpacked):
        source.folder = path.archive.parent
    source.split = split
    return source


def _read_path(path: Path, format: str | None, options: ReadOptions) -> Source:
    if path.is_dir() and (not format or format in _BY_FORMAT):
        return folders.read(path, lambda table: _read_path(table, None, options))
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


def _each(given: Any) -> list[Any]:
    """The paths and tables in what was given for one split."""
    if not isinstance(given, list | tuple | set | Iterator):
        return [given]
    several = list(given)
    return [several] if memory.holds_rows(several) else several


def _tables(given: Any, split: str | None, format: str | None) -> Sequence[Located]:
    if not isinstance(given, str | os.PathLike):
        if isinstance(given, Mapping) and given and all(map(hugging_face.is_dataset, given.values())):
            return hugging_face.splits_of(given, split)
        return [(split, partial(memory.read, given))]
    path = Path(given).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]  # noqa: PTH207
    if not matches and not format and isinstance(given, str) and hugging_face.is_hub_id(given):
        return hugging_face.hub_splits(given, split)
    if not matches or not str(given):
        raise InputError(f"There is no file or folder {str(given)!r}. Check the path.")
    return [table for match in matches for table in _tables_at(match, split, format)]


def _tables_at(path: Path, split: str | None, format: str | None) -> Sequence[Located]:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a plain file, and a table is read more than once. Save it to a file.")
    if format and format not in _BY_FORMAT:
        return [(split, path)]
    if path.is_dir():
        return hugging_face.saved_splits(path, split) if hugging_face.is_saved(path) else [(split, path)]
    ending = path.suffix.lower().removeprefix(".")
    if ending in archives.ENDINGS and format not in ("xlsx", "xlsm") and not _find_reader(ending):
        return archives.unpack(path, split, _BY_FORMAT)
    return [(split, path)]


def _check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise InputError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from error
