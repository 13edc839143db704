"""The few rows on which a fast path must equal the plain one. They are made of a job's own texts and images."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from featurestore.datasets import Cell, ImageRef
from featurestore.engine.rows.prepare import prepare_image
from featurestore.engine.rows.rejection import accepted_prompts
from featurestore.engine.rows.windows import Samples
from featurestore.models.base import Model, Picture, Prompt, Shown
from featurestore.models.traits import Traits
from featurestore.models.views import TOKENS, View

# Characters in the longest row. On a card it spans several of flash attention's tiles; on a CPU it must be quick.
CARD_LENGTH = 1600
CPU_LENGTH = 160
FILLER = "The river rose in the night, and by morning the old bridge was closed."  # for jobs of images alone


class Case(NamedTuple):
    """Prompts for one tower, and the views to compare."""

    prompts: list[Prompt]
    views: list[View]


def check_cases(model: Model, traits: Traits, samples: Samples) -> list[Case]:
    """One case for each tower of a job."""
    cases = []
    for tower, (window, views) in samples.items():
        # An image costs a CPU a second or so. One is enough where rows share it, and only its text model is batched.
        count = 1 if tower == "joint" and model.device.type == "cpu" else 2
        rows = _rows(model, tower, window.rows, _pictures(model, window.rows, count))
        if prompts := accepted_prompts(model, rows):
            cases.append(Case(prompts, checked_views(traits, views, model.depth)))
    return cases


def checked_views(traits: Traits, views: Sequence[str], depth: int | None = None) -> list[View]:
    """A job's views, and the deepest mean, which meets every token and tells a fault from rounding best."""
    telling = [str(View("mean", depth))] if "mean" in traits.poolings else []
    pooled = [view.replace(TOKENS, "mean") for view in views]
    return [View.parse(view) for view in sorted({*pooled, *telling})]


def _rows(model: Model, tower: str, own: Sequence[Sequence[Cell]], pictures: list[Picture]) -> list[Shown]:
    """Rows of unequal lengths. Two of them start alike, with the same image if there is one."""
    if tower == "image":
        return [[picture] for picture in pictures]
    has_text_row = any(all(isinstance(cell, str) for cell in row) for row in own)
    if not (pictures or has_text_row):
        return []
    length = CPU_LENGTH if model.device.type == "cpu" else CARD_LENGTH
    text = _joined_texts(own, 2 * length)
    long = text[:length]
    forked = text[: length // 2] + " " + text[-length // 4 :]
    short = text[length : length + length // 5]
    shared = pictures[:1]
    rows: list[Shown] = [[*shared, long], [*shared, forked], [short] if has_text_row else [*shared, short]]
    return rows + [[picture, short] for picture in pictures[1:]]


def _joined_texts(rows: Sequence[Sequence[Cell]], length: int) -> str:
    words = [word for row in rows for cell in row if isinstance(cell, str) for word in cell[:length].split()]
    text = ""
    for word in cycle(words or FILLER.split()):
        text += word + " "
        if len(text) > length:
            break
    return text[:length]


def _pictures(model: Model, rows: Sequence[Sequence[Cell]], count: int) -> list[Picture]:
    """The first images that can be read."""
    pictures = []
    for image in dict.fromkeys(cell for row in rows for cell in row if isinstance(cell, ImageRef)):
        if isinstance(picture := prepare_image(model, image), Picture):
            pictures.append(picture)
        if len(pictures) == count:
            break
    return pictures
