"""A generated dataset whose label needs both the picture and the claim: is the shape of the colour that is claimed?"""

import csv
import itertools
import os
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

from featurestore.util.arguments import public

TABLE = "shapes.csv"
COLOURS = {"red": (215, 40, 40), "green": (40, 165, 60), "blue": (40, 80, 215)}
LIKENESSES = {"red": "a ripe tomato", "green": "fresh grass", "blue": "the deep sea"}
ROUNDS = {"train": 5, "val": 2, "test": 2}  # a round is two pictures for each pair of colours
WORDINGS_A_PAIR = 4
SIDE = 128

_WORDS = (
    ("the", "this", "that", "one", "a"),
    ("shape", "figure", "object", "symbol", "form", "sign"),
    ("here", "shown", "above", "drawn", "pictured"),
)


@public
def write_shapes(folder: str | os.PathLike[str], seed: int = 0) -> Path:
    """Write shapes.csv and its pictures.

    Each picture and each claim is supported as often as it is refuted, so neither alone beats chance.
    No picture and no claim stands in two splits.

    Args:
        folder: Where they go.
        seed: Sets the wordings and the shapes.

    Returns:
        The table's path.

    Example:
        ```python
        featurestore.write_shapes("shapes")
        ```
    """
    folder = Path(folder)
    rng = random.Random(seed)
    (folder / "shapes").mkdir(parents=True, exist_ok=True)
    wordings = [" ".join(words) for words in itertools.product(*_WORDS)]
    rng.shuffle(wordings)
    pairs = [
        (split, colours)
        for split, rounds in ROUNDS.items()
        for colours in list(itertools.combinations(COLOURS, 2)) * rounds
    ]
    rows = []
    for number, (split, colours) in enumerate(pairs):
        files = {colour: f"shapes/{2 * number + side:02}.png" for side, colour in enumerate(colours)}
        for colour, file in files.items():
            _picture(colour, rng).save(folder / file)
        subjects = [wordings.pop() for _ in range(WORDINGS_A_PAIR)]
        rows += [(split, f"pair-{number}", *row) for row in _crossed(files, subjects)]
    with (folder / TABLE).open("w", newline="", encoding="utf-8") as table:
        writer = csv.writer(table)
        writer.writerow(["id", "split", "group", "claim", "claim_image", "label"])
        writer.writerows((f"row-{number}", *row) for number, row in enumerate(rows))
    return folder / TABLE


def _crossed(files: dict[str, str], subjects: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each picture with each claim."""
    for (colour, file), subject, claimed in itertools.product(files.items(), subjects, files):
        # One word at the end of a claim barely moves a small model's mean over 80 tokens, so it comes first and often.
        claim = f"{claimed.title()}: {subject} is {claimed}, as {claimed} as {LIKENESSES[claimed]}."
        yield claim, file, "supported" if claimed == colour else "refuted"


def _picture(colour: str, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    radius = rng.randint(52, 58)
    fill = tuple(channel + rng.randint(-20, 20) for channel in COLOURS[colour])
    corners = rng.choice((6, 8, 60))
    turn = rng.randrange(360)
    ImageDraw.Draw(picture).regular_polygon((SIDE / 2, SIDE / 2, radius), corners, turn, fill)
    return picture
