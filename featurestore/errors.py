"""The errors that a user can cause, and our warnings. Each message names the cause and the fix."""

import difflib
import inspect
import warnings
from collections.abc import Iterable


class FstoreError(Exception):
    """The base of every error that the command line prints without a traceback."""


class InputError(FstoreError):
    """A file, name or option that can't be used as given."""


class NotFoundError(FstoreError):
    """A dataset, feature, version or run that the store doesn't hold."""


class StaleError(FstoreError):
    """Stored vectors that no longer match their table, or each other."""


class DamagedError(FstoreError):
    """Stored bytes that are missing or differ from their digest."""


class StorageError(FstoreError):
    """A disk or server that refused a read or a write."""


class ModelError(FstoreError):
    """A model that can't be found, loaded or run here."""


class FstoreWarning(UserWarning):
    """Something that fstore changed or left out, or that qualifies a result."""


def warn(message: str) -> None:
    """Issue an `FstoreWarning` that points at the line of the user's program that called fstore."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "featurestore":
        frame = frame.f_back
        level += 1
    warnings.warn(message, FstoreWarning, stacklevel=level)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return f"Choose from: {shown}." if choices else ""
