"""Which column plays which part."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal


@dataclass(frozen=True)
class Roles:
    """Column names, slugged. For id, split, label and group, None is "not found" and "" is "use none"."""

    ROW_COLUMNS: ClassVar = ("id", "label", "group")
    SINGLE: ClassVar = ("id", "split", "label", "group")

    id: str | None = None
    split: str | None = None
    label: str | None = None
    group: str | None = None
    text: tuple[str, ...] = ()
    image: tuple[str, ...] = ()
    format: str | None = None

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Roles":
        return replace(cls(**saved), text=tuple(saved["text"]), image=tuple(saved["image"]))

    @property
    def content(self) -> tuple[str, ...]:
        return self.text + self.image

    def kind(self, column: str) -> Literal["text", "image"]:
        return "image" if column in self.image else "text"

    def stored_columns(self) -> list[str]:
        """The columns of the Parquet file."""
        texts = [f"{part}:{column}" for column in self.text for part in ("text", "digest")]
        images = [f"{part}:{column}" for column in self.image for part in ("path", "bytes", "digest")]
        return [*self.SINGLE, *texts, *images]
