"""The names of features and versions."""

import re
from typing import NamedTuple

from featurestore.errors import InputError
from featurestore.util.names import check_name

_FEATURE = re.compile(r"([^:@]+):([^:@]+)(?::([^:@]+))?(?:@([^:@]+))?")


class Key(NamedTuple):
    """One feature on one split of a dataset. Each key numbers its own versions."""

    dataset: str
    model: str
    input: str
    split: str

    @property
    def path(self) -> str:
        return "/".join(check_name(kind, name) for kind, name in self._asdict().items())

    @property
    def feature(self) -> str:
        return f"{self.model}:{self.input}"


class FeatureName(NamedTuple):
    """MODEL:INPUT[:VIEW][@REF], parsed."""

    model: str
    input: str
    view: str | None = None
    ref: str | None = None

    def __str__(self) -> str:
        return ":".join(filter(None, self[:3])) + (f"@{self.ref}" if self.ref else "")


def parse_feature(text: "str | FeatureName") -> FeatureName:
    if not (match := _FEATURE.fullmatch(str(text).strip())):
        raise InputError(f"{text!r} is not a feature. Write MODEL:INPUT[:VIEW][@REF], as `fstore ls` shows them.")
    for kind, name in zip(("model", "input", "view", "tag"), match.groups(), strict=True):
        if name is not None:
            check_name(kind, name)
    return FeatureName(*match.groups())


def version_number(ref: int | str) -> int | None:
    """The number in 2 or "v2". None for a tag."""
    if isinstance(ref, int):
        return ref
    return int(ref[1:]) if re.fullmatch(r"v[0-9]{1,18}", ref) else None
