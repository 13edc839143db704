"""JSON Lines and JSON, told apart by what the file holds rather than by its name."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from featurestore.datasets import limits
from featurestore.datasets.readers.source import ReadOptions, Row, Source, column_names, is_filled, lines, open_text
from featurestore.datasets.readers.values import Number, TooDeep, as_cell, whole_characters
from featurestore.errors import InputError, warn
from featurestore.util.names import slug, usual_split

Object = dict[str, Any]


def read(path: Path, options: ReadOptions) -> Source:
    if _is_json_lines(path, options):
        return _source(path, lambda: _line_objects(path, options), options)
    if path.stat().st_size > limits.DOCUMENT_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.DOCUMENT_BYTES:,} bytes for JSON. Save it as JSON Lines."
        )
    with open_text(path, options) as file:
        objects = _document_objects(path, _parse(path, file.read().rstrip() or "[]", 1))
    return _source(path, lambda: objects, options)


def _is_json_lines(path: Path, options: ReadOptions) -> bool:
    """Whether the first two lines each start an object. In a JSON document, the second can't."""
    with open_text(path, options) as file:
        starts = (line.strip() for line in iter(lambda: file.readline(limits.LINE_CHARACTERS), ""))
        first = list(islice(filter(None, starts), 2))
    if len(first) == 1 and path.suffix.lower() == ".json":
        return False
    return all(line.startswith("{") for line in first) and not (first and first[0].endswith(("[", ",", ":")))


def _line_objects(path: Path, options: ReadOptions) -> Iterator[Object]:
    for number, line in enumerate(lines(path, options), 1):
        if line.strip():
            value = _parse(path, line.rstrip(), number)
            if not isinstance(value, dict):
                raise InputError(f'{path}, line {number} is not an object. Write each row as {{"column": value}}.')
            yield value


def _document_objects(path: Path, document: Any) -> list[Object]:
    if _is_rows(document):
        return document
    if isinstance(document, dict) and document:
        tables = {key: value for key, value in document.items() if value and _is_rows(value)}
        if tables and all(map(usual_split, tables)):
            return [{"split": key} | row for key, rows in tables.items() for row in rows]
        if len(tables) == 1:
            (key,) = tables
            if len(document) > 1:
                warn(f"{path}: the rows are those under {key!r}, and its other keys are skipped.")
            return tables[key]
        if not tables and (rows := _from_columns(document)):
            return rows
    raise InputError(f'{path} does not hold one table. Save it as a list of rows: [{{"column": value}}, ...].')


def _from_columns(document: Object) -> list[Object]:
    """Rows from a list per column, or from an object per column keyed by row number, as pandas writes."""
    columns = list(document.values())
    if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in columns):
        keys = dict.fromkeys(key for column in columns for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return []


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _source(path: Path, objects: Callable[[], Iterable[Object]], options: ReadOptions) -> Source:
    """The table of some objects. It takes two passes, since any row may bring a new key."""
    names_of = lru_cache(lambda keys: column_names(path, keys))
    columns = {slug(key): key for key in dict.fromkeys(key for row in objects() for key in row)}
    columns.pop("", None)

    def rows() -> Iterator[Row]:
        for number, row in enumerate(objects(), 1):
            named = dict(zip(names_of(tuple(row)), row.values(), strict=True))
            try:
                cells = [as_cell(named.get(column)) for column in columns]
            except TooDeep as error:
                raise InputError(f"{path}, row {number}: {error}. Flatten it.") from error
            if options.keep_empty_rows or is_filled(cells):
                yield [whole_characters(path, number, cell) for cell in cells]

    return Source(path, list(columns.values()), rows())


def _distinct_keys(pairs: list[tuple[str, Any]]) -> Object:
    result = dict(pairs)
    if len(result) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {repeated!r} stands twice in one object")
    return result


# Python writes a missing value as NaN.
_DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
    object_pairs_hook=_distinct_keys,
    strict=False,
)


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {place} is not valid JSON: {error.msg}. Repair it there.") from error
    except (ValueError, RecursionError) as error:
        problem = TooDeep() if isinstance(error, RecursionError) else error
        raise InputError(f"{path}, from line {first_line}: {problem}. Repair that value.") from error
