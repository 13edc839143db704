"""What goes into an encoder, windows of rows, and what comes out of it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from featurestore.datasets import Cell, ImageRef, digests, image_ref, lossless_bytes
from featurestore.errors import InputError
from featurestore.store import PartWriter

if TYPE_CHECKING:
    from PIL.Image import Image


ImageSource: TypeAlias = "os.PathLike[str] | bytes | Image | ImageRef"
Row: TypeAlias = "str | ImageSource | Sequence[str | ImageSource]"  # a string is always a text
Vectors = dict[str, np.ndarray]  # by view


class Window(NamedTuple):
    """Rows that are prepared together."""

    digests: np.ndarray
    rows: list[tuple[Cell, ...]]
    names: list[str]  # for messages

    @classmethod
    def of(cls, rows: Sequence[Row], first: int = 0) -> "Window":
        """A window of rows that are in no dataset, with the digests that a dataset would give them."""
        names = [f"row {first + place}" for place in range(len(rows))]
        cells = [_cells(row, name) for row, name in zip(rows, names, strict=True)]
        return cls(_content_digests(cells), cells, names)


Samples = dict[str, tuple[Window, list[str]]]  # by tower: some of the rows to come, and the views wanted of them


class Encoded(NamedTuple):
    """Some of a window's rows that are done: those with vectors, and those that can't be shown to the model."""

    window: Window
    places: list[int]  # in the window, of the rows that have vectors
    vectors: Vectors
    truncated: list[bool]
    unreadable: dict[int, str]  # the reason, by place

    @property
    def rows(self) -> int:
        return len(self.places) + len(self.unreadable)

    def write(self, writer: PartWriter) -> None:
        """Hand the vectors, and the reasons for unreadable rows, to the store."""
        for place, reason in self.unreadable.items():
            writer.skip(self.window.digests[place : place + 1].tobytes(), reason)
        if self.places:
            writer.add(self.window.digests[self.places], self.vectors, np.array(self.truncated))


def kinds_of(cells: Sequence[Cell]) -> list[str]:
    return ["text" if isinstance(cell, str) else "image" for cell in cells]


def as_image(source: "str | ImageSource") -> ImageRef:
    """A reference to an image that is given as a path, an s3:// URL, a file's bytes or a PIL image."""
    from PIL.Image import Image

    if isinstance(source, ImageRef):
        return source
    if isinstance(source, str | os.PathLike):
        return image_ref(source)
    if not isinstance(source, bytes | Image):
        raise InputError(f"An image is a path, bytes or a PIL image, not {type(source).__name__}.")
    data = source if isinstance(source, bytes) else lossless_bytes(source)
    return ImageRef(xxh3_128_digest(data), "in memory", data)


def _cells(row: Row, name: str) -> tuple[Cell, ...]:
    """A row's cells as a dataset would show them: an image that stands twice is given once."""
    given = row if isinstance(row, Sequence) and not isinstance(row, str | bytes) else [row]
    cells: list[Cell] = []
    for cell in given:
        if isinstance(cell, str):
            cells.append(cell)
        elif (image := as_image(cell)) not in cells:
            cells.append(image)
    if not cells or any(isinstance(cell, str) and not cell.strip() for cell in cells):
        raise InputError(f"There is an empty text in {name}. Give it some words, or leave it out.")
    return tuple(cells)


def _content_digests(rows: Sequence[Sequence[Any]]) -> np.ndarray:
    places_by_kinds = defaultdict(list)
    for place, cells in enumerate(rows):
        places_by_kinds[tuple(kinds_of(cells))].append(place)
    found = np.empty(len(rows), "S16")
    for kinds, places in places_by_kinds.items():
        columns = zip(*(rows[place] for place in places), strict=True)
        found[places] = digests.of_contents(kinds, list(map(_cell_digests, columns)))
    return found


def _cell_digests(cells: Sequence[Any]) -> np.ndarray:
    if not isinstance(cells[0], str):
        return digests.as_array(cell.digest for cell in cells)
    try:
        return digests.of_texts(cells)
    except UnicodeEncodeError as error:
        raise InputError("A text holds bytes that are not valid Unicode. Give it in UTF-8.") from error
