"""Which column plays which part."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from featurestore.datasets.tasks import Task

# Format 1 has exactly these under "roles". The others stand beside it, and only where they are set.
_ALWAYS_SAVED = ("id", "split", "label", "group", "text", "image", "format")
_SAVED_IF_SET = ("indicators", "kept", "dropped", "task", "label_case", "decimal")


@dataclass(frozen=True)
class Roles:
    """Column names, slugged, and how the labels are read. A later version inherits them.

    For id, split, label and group, None is "not found" and "" is "use none".
    """

    SINGLE: ClassVar = ("id", "split", "label", "group")

    id: str | None = None
    split: str | None = None
    label: str | None = None
    group: str | None = None
    text: tuple[str, ...] = ()
    image: tuple[str, ...] = ()
    format: str | None = None
    indicators: tuple[str, ...] = ()  # 0/1 columns in place of `label`; they are among the kept
    kept: tuple[str, ...] = field(default=(), compare=False)  # stored as text, and no input by themselves
    dropped: tuple[str, ...] = ()  # not stored, at the user's wish
    task: Task | None = None  # None is classes, where nobody said so
    label_case: Literal["keep", "merge"] | None = None
    decimal: Literal["point", "comma"] | None = None

    @classmethod
    def load(cls, description: dict[str, Any]) -> "Roles":
        saved = description["roles"] | {name: description[name] for name in _SAVED_IF_SET if name in description}
        fields: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in saved.items()}
        return cls(**fields)

    def describe(self) -> dict[str, Any]:
        """The entries that stand for these roles in a description."""
        plain = {name: list(each) if isinstance(each, tuple) else each for name, each in vars(self).items()}
        roles = {name: plain[name] for name in _ALWAYS_SAVED}
        return {"roles": roles} | {name: plain[name] for name in _SAVED_IF_SET if plain[name]}

    @property
    def content(self) -> tuple[str, ...]:
        return self.text + self.image

    @property
    def showable(self) -> tuple[str, ...]:
        """The columns that an input may have: a kept one only where a user names it, and never a label's."""
        return self.content + tuple(column for column in self.kept if column not in self.indicators)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return (self.label,) if self.label else self.indicators

    def kind(self, column: str) -> Literal["text", "image"]:
        return "image" if column in self.image else "text"

    def stored_columns(self) -> list[str]:
        """The columns of the Parquet file."""
        texts = [f"{part}:{column}" for column in self.text for part in ("text", "digest")]
        images = [f"{part}:{column}" for column in self.image for part in ("path", "bytes", "digest")]
        return [*self.SINGLE, *texts, *images, *(f"column:{column}" for column in self.kept)]
