"""The errors that a user can cause, and our warnings. Each message names the cause and the fix.

Messages are written with the command line's flags. In Python they are shown with the keywords of the same meaning.
"""

import difflib
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# The keywords that are unlike their flags.
KEYWORDS = {"as": "name", "layer": "layers", "input": "inputs", "view": "views", "wording": "wordings"}
# Flags that take no value.
SWITCHES = {
    *("append", "clear", "download", "dry-run", "force", "fuse", "generate", "halving", "parts", "rehash", "replace"),
    *("labels", "resplit", "runs", "share-credentials", "skip-unknown", "table-order", "trust-remote-code", "two-step"),
    *("approximate", "copy-weights", "exact"),
}
# Words that are a flag's value. Any other value must be a number, a PLACEHOLDER, or in single quotes.
_WORDS = "cpu|cuda|torch|onnx|tensorrt|[a-z]+[0-9]+|utf-[0-9]+|keep|merge|mocheg|projected"
_FLAG = re.compile(
    # Commands in backticks and users' text in quotes are matched first, and left as they are.
    r"`[^`]*`|(?<!\w)'[^']*'|\"[^\"]*\""
    rf"|(?<![^\s(])--(?P<flag>[a-z][a-z-]*)(?: (?:(?P<word>{_WORDS})\b|(?P<value>(?:[A-Z]+|[0-9]+)\b|'[^']*')))?"
)
_on_command_line = False


class FstoreError(Exception):
    """The base of every error that the command line prints without a traceback."""

    def __str__(self) -> str:
        return for_reader(super().__str__())


class InputError(FstoreError, ValueError):
    """A file, name or option that can't be used as given."""


class ArgumentError(InputError, TypeError):
    """A keyword that a function doesn't have, or an argument that it lacks."""


class NotFoundError(FstoreError, LookupError):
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


@contextmanager
def on_command_line() -> Iterator[None]:
    """Within it, messages name flags and not keywords, on every thread."""
    global _on_command_line
    before = _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = before


def for_reader(message: str) -> str:
    """A message as its reader should see it: `--max-tokens 64` becomes `max_tokens=64` for a Python program."""
    return message if _on_command_line else _FLAG.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    flag = match["flag"]
    if flag is None:
        return match[0]
    keyword = KEYWORDS.get(flag, flag.removeprefix("no-").replace("-", "_"))
    if flag.startswith("no-") or flag in SWITCHES:
        return f"{keyword}={flag in SWITCHES}" + match[0].removeprefix(f"--{flag}")
    if match["word"]:
        return f'{keyword}="{match["word"]}"'
    return f"{keyword}={match['value']}" if match["value"] else f"`{keyword}`"


def reason_of(error: BaseException) -> str:
    """What a library says went wrong: its first line and any that continue it, without the closing full stop."""
    lines: list[str] = []
    for line in str(error).strip().splitlines():
        if not line.strip() or (lines and not line.lstrip()[:1].islower() and not lines[-1].endswith((":", ","))):
            break
        lines.append(line.strip())
    return " ".join(lines).rstrip(".") or type(error).__name__


def warn(message: str) -> None:
    """Issue an `FstoreWarning` that points at the line of the user's program that called fstore."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "featurestore":
        frame = frame.f_back
        level += 1
    warnings.warn(for_reader(message), FstoreWarning, stacklevel=level)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    choices = list(known)
    same = [choice for choice in choices if choice.casefold() == word.casefold()]
    if nearest := same or difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return f"Choose from: {shown}." if choices else ""
