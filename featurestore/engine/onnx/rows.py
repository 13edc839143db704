"""The rows that an export is checked on: the user's own, made-up ones where those are few, and the extremes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice

import numpy as np
from PIL import Image

from featurestore.datasets import Cell, ImageRef, UnreadableImage, open_image

Row = Sequence[str | Image.Image]

ORDINARY = "ordinary rows"
FEWEST = 16  # fewer rows have no steady centre
SUBJECTS = ["The mayor", "A new study", "This photograph", "Her younger brother", "The central bank", "A viral video"]
VERBS = ["shows", "denies", "says nothing about", "was blamed for", "warned of", "celebrates"]
OBJECTS = ["a flooded street", "the vaccine's side effects", "rising prices", "2,400 lost jobs", "an eclipse", "a goal"]
ENDINGS = ["", " in Lagos", " last winter", ", according to officials who asked not to be named", " (updated 9 May)"]


def own_rows(tower: str, cells: Sequence[Sequence[Cell]], most: int) -> list[Row]:
    """Up to `most` of the user's rows that can be read."""
    return list(islice(cells if tower == "text" else _opened(cells), most))  # type: ignore[arg-type]


def gate_rows(tower: str, own: Sequence[Row], max_tokens: int) -> dict[str, list[Row]]:
    ordinary = [*own, *islice(made_up(tower), max(0, FEWEST - len(own)))]
    if tower == "image":
        return {ORDINARY: ordinary}
    words = " ".join(str(cell) for row in ordinary for cell in row).split()
    # The made-up words are there for rows that make no tokens at all.
    words = [word[:40] for word in words[:max_tokens]] + OBJECTS
    longest: list[Row] = [[" ".join(islice(cycle(order), 2 * max_tokens))] for order in (words, words[::-1])]
    return {
        ORDINARY: ordinary,
        "shortest rows": [["a"], ["I"], ["7"]],
        "longest rows": longest,
        "short beside long": [["no"], [" ".join(OBJECTS)]],
    }


def made_up(tower: str) -> Iterator[Row]:
    """An endless run, the same each time: sentences, or crops of the two photographs that scikit-learn ships."""
    random = np.random.default_rng(0)
    while tower == "text":
        sentences = ("{} {} {}{}.".format(*map(random.choice, (SUBJECTS, VERBS, OBJECTS, ENDINGS))) for _ in range(3))
        yield [" ".join(islice(sentences, int(random.integers(1, 4))))]

    from sklearn.datasets import load_sample_images

    for photo in cycle(load_sample_images().images):
        height, width = (random.integers(size // 4, size) for size in photo.shape[:2])
        top = random.integers(photo.shape[0] - height)
        left = random.integers(photo.shape[1] - width)
        yield [Image.fromarray(photo[top : top + height, left : left + width, random.permutation(3)])]


def _opened(cells: Sequence[Sequence[Cell]]) -> Iterator[Row]:
    for image, *_ in cells:
        assert isinstance(image, ImageRef)
        with suppress(UnreadableImage):
            yield [open_image(image)]
