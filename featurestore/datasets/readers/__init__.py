"""One reader per kind of file, each giving a Source."""

import glob
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurestore.datasets.readers import delimited, factify2, folders, json_rows, memory, mocheg, parquet, xlsx
from featurestore.datasets.readers.source import ReadOptions, Source
from featurestore.errors import InputError, suggest
from featurestore.util.names import split_name

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Sources = Paths | Mapping[str, Any] | Any  # or whatever pyarrow.table takes

PUBLISHED = {"mocheg": mocheg.read, "factify2": factify2.read}
_BY_FORMAT = {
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
    _check_encoding(options.encoding)
    if format and format not in PUBLISHED | _BY_FORMAT:
        raise InputError(f"There is no format {format!r}. {suggest(format, PUBLISHED | _BY_FORMAT)}")
    if not isinstance(path, Path):
        source = memory.read(path, options)
    elif format and format in PUBLISHED:
        source = PUBLISHED[format](path, options)
    elif path.is_dir():
        source = folders.read(path)
    elif (kind := format or path.suffix.lower().removeprefix(".")) in _NOT_TEXT:
        raise InputError(f"{path} can't be read as it is. Unpack it, or save it as CSV, JSON, Parquet or .xlsx.")
    else:
        source = _BY_FORMAT.get(kind, delimited.read)(path, options)
    source.split = split
    return source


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
