"""Typed values, from JSON, Parquet or a spreadsheet, as the text that was typed."""

import json
import math
from pathlib import Path
from typing import Any

from featurestore.datasets import limits
from featurestore.errors import warn


class Number(str):
    """A JSON number with its digits untouched: 1.10 is not 1.1."""


class TooDeep(ValueError):
    def __str__(self) -> str:
        return f"a value is nested deeper than the limit of {limits.JSON_DEPTH} levels"


def as_cell(value: Any) -> str | bytes:
    if isinstance(value, bytes):
        return value or ""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # how Hugging Face stores an image
        return as_cell(value["bytes"] or value["path"])
    return as_text(value)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return _as_json(value, 1) if isinstance(value, bool | dict | list) else str(value)


def whole_characters(path: Path, number: int, cell: str | bytes) -> str | bytes:
    """Replace half of a surrogate pair, as in a text truncated inside an emoji. JSON can hold one; UTF-8 can't."""
    if isinstance(cell, bytes) or cell.isascii():
        return cell
    repaired = cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if repaired != cell:
        warn(f"{path}, row {number} holds half a character, which is read as \ufffd.")
    return repaired


def _as_json(value: Any, depth: int) -> str:
    if isinstance(value, Number):
        return value
    if not isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    if depth > limits.JSON_DEPTH:
        raise TooDeep
    if isinstance(value, dict):
        pairs = (f"{_as_json(key, depth)}: {_as_json(item, depth + 1)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return "[" + ", ".join(_as_json(item, depth + 1) for item in value) + "]"
