"""Checking the keys of a TOML table, and their values against type hints."""

import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from featurestore.errors import InputError, suggest

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


Parsed = TypeVar("Parsed")


def parse(kind: type[Parsed], table: Any) -> Parsed:
    """A table of TOML or JSON as a dataclass, or as any other type that msgspec knows. An unknown key is an error."""
    _check_keys(msgspec.inspect.type_info(kind), table, "")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        problem = re.sub(r" \| null|`", "", problem)  # TOML has no null
        raise InputError(f"{place.strip('.`')}: {problem}." if place else f"{problem}.") from None


def _check_keys(kind: Any, value: Any, place: str) -> None:
    """msgspec passes over a dataclass's unknown keys, and a typo is the commonest mistake."""
    if isinstance(kind, msgspec.inspect.UnionType):
        for member in kind.types:
            _check_keys(member, value, place)
    elif hasattr(kind, "item_type") and isinstance(value, list):
        for item in value:
            _check_keys(kind.item_type, item, place)
    elif hasattr(kind, "value_type") and isinstance(value, dict):
        for key, item in value.items():
            _check_keys(kind.value_type, item, f"{place}{key}: ")
    elif hasattr(kind, "fields") and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        for key, item in value.items():
            if key not in fields:
                raise InputError(f"{place}Unknown key {key!r}. {suggest(key, fields)}")
            _check_keys(fields[key], item, f"{place}{key}: ")


def check_table(table: Mapping[str, Any], hints: Mapping[str, Any]) -> None:
    for key, value in table.items():
        if key not in hints:
            raise InputError(f"Unknown key {key!r}. {suggest(key, hints)}")
        if not _fits(value, hints[key]):
            raise InputError(f"{key} must be {_in_words(hints[key])}, not {value!r:.80}.")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where in the file a mistake is."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _fits(value: Any, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    parts = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is Sequence:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if origin is Mapping:
        return isinstance(value, dict) and all(_fits(item, parts[1]) for item in value.values())
    return hint is Any or type(value) is hint or (hint is float and type(value) is int)


def _in_words(hint: Any) -> str:
    origin = typing.get_origin(hint)
    parts = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(filter(None, map(_in_words, parts)))
    if origin in (Sequence, Mapping):
        each = _in_words(parts[-1])
        return ("a list" if origin is Sequence else "a table") + (f" (each {each})" if each else "")
    return _WORDS.get(hint, "")
