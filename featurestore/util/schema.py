"""Validating a table of TOML or JSON against a type."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from featurestore.errors import InputError, suggest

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


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where in the file a mistake is."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
