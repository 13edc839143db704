"""Checking the arguments of public functions, so that a slip in Python gets as clear an error as in a shell."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, ParamSpec, TypeVar

from featurestore.errors import ArgumentError, InputError, suggest

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function refuse unknown keywords and choices by name, and take a list in place of its `*arguments`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Result:
        bound = _bind(function.__name__, signature, arguments, keywords)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(_flattened(value))
                if value and not bound.arguments[name]:  # giving none means all, which an empty list must not
                    raise InputError(f"The list of {name} is empty. Name some, or give no list.")
            elif choices := _choices(parameter.annotation):
                _check_choices(name, value, choices)
        return function(*bound.args, **bound.kwargs)

    return checked


def _bind(name: str, signature: inspect.Signature, arguments: Any, keywords: Any) -> inspect.BoundArguments:
    try:
        return signature.bind(*arguments, **keywords)
    except TypeError as error:
        known = [each.name for each in signature.parameters.values() if each.kind is not each.VAR_POSITIONAL]
        known = [keyword for keyword in known if keyword != "self"]
        unknown = [keyword for keyword in keywords if keyword not in known]
        if not unknown:
            raise ArgumentError(f"{name}(): {error}. Its options are given by keyword.") from None
        if unknown[0] in signature.parameters:
            raise ArgumentError(f"{name}() takes its {unknown[0]} by position, with no keyword.") from None
        raise ArgumentError(f"{name}() has no keyword {unknown[0]!r}. {suggest(unknown[0], known)}") from None


def _flattened(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def _choices(annotation: Any) -> list[str]:
    """The strings that an annotation allows, or none where it allows any string."""
    leaves = list(_leaves(annotation))
    return [] if str in leaves else [leaf for leaf in leaves if isinstance(leaf, str)]


def _leaves(annotation: Any) -> Iterator[Any]:
    if typing.get_origin(annotation) is Literal:
        yield from typing.get_args(annotation)
    elif isinstance(annotation, type) and not typing.get_args(annotation):
        yield annotation
    else:
        for part in typing.get_args(annotation):
            yield from _leaves(part)


def _check_choices(name: str, value: Any, choices: list[str]) -> None:
    for each in _flattened([value]):
        if isinstance(each, str) and each not in choices:
            raise InputError(f"Unknown {name} {each!r}. {suggest(each, dict.fromkeys(choices))}")
