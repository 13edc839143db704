"""Names that are safe as one step of a path, on every file system and object store."""

import re
import unicodedata
from collections.abc import Iterable

from featurestore.errors import InputError

LONGEST = 120
SPLIT_ORDER = ("train", "val", "test")
POOLED = "train+val"  # the rows of both splits as one, for cross-validation. No stored split can have this name.
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")
_SPLIT_SPELLINGS = {
    "training": "train",
    "dev": "val",
    "development": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "testing": "test",
}


def slug(text: str) -> str:
    """`Claim OCR` as claim_ocr, `Org/Model` as org-model. Letters outside ASCII lose their accents or become codes."""
    letters = unicodedata.normalize("NFKD", text).casefold()
    plain = "".join(_in_ascii(letter) for letter in letters if unicodedata.category(letter) not in ("Mn", "Cf"))
    return re.sub(r"[^a-z0-9_.-]+", "_", plain.replace("/", "-"))[:LONGEST].strip("_.-")


def _in_ascii(letter: str) -> str:
    return f"u{ord(letter):x}" if letter.isalnum() and not letter.isascii() else letter


def check_name(kind: str, name: str) -> str:
    """Return the name of a dataset, split, input, model or tag, or refuse it."""
    if _NAME.fullmatch(name) and name != "zarr.json" and len(name) <= LONGEST:
        return name
    example = slug(name).replace("zarr.json", "zarr") or kind
    raise InputError(
        f"{name[:LONGEST]!r} can't be the {kind}'s name. Use up to {LONGEST} lower-case letters, digits, '_', '.' "
        f"and '-', starting with a letter or digit, such as {example!r}."
    )


def split_name(typed: str) -> str:
    """One name for each way to spell a split: `Validation` and `dev` are val."""
    name = "_".join(typed.lower().split())
    return check_name("split", usual_split(name) or name)


def parts_of(split: str) -> list[str]:
    """The stored splits behind a split's name: itself, unless it is `POOLED`."""
    return split.split("+")


def in_split_order(splits: Iterable[str]) -> tuple[str, ...]:
    """The distinct splits: train, val and test, and then the others by name."""
    found = set(splits)
    return (*(split for split in SPLIT_ORDER if split in found), *sorted(found.difference(SPLIT_ORDER)))


def usual_split(typed: str) -> str | None:
    """train, val or test, if that is what the text spells."""
    name = slug(typed[:LONGEST])
    return name if name in SPLIT_ORDER else _SPLIT_SPELLINGS.get(name)
