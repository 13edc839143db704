"""Factify2, with three labels. Its test set has none, so val becomes test and a tenth of train becomes val."""

import logging
from collections.abc import Iterator
from pathlib import Path

from featurestore.datasets.readers.published.layout import COLUMNS, find_root, named_cells, paper_label
from featurestore.datasets.readers.source import ReadOptions, Row, Source
from featurestore.errors import InputError

log = logging.getLogger(__name__)

_LABELS = {
    "support_multimodal": "supported",
    "support_text": "supported",
    "insufficient_multimodal": "NEI",
    "insufficient_text": "NEI",
    "refute": "refuted",
}
_FIELDS = ("column_1", "category", "claim", "document", "claim_image", "document_image")
_SEED = 42


def read(folder: Path, options: ReadOptions) -> Source:
    root = find_root(folder, "train.csv", "Factify2")
    if not (root / "val.csv").is_file():
        raise InputError(f"{root} has no val.csv, which becomes the test split. Put it beside train.csv.")
    log.info("Factify2's test.csv has no labels, so val.csv is the test split and a tenth of train.csv is val.")
    return Source(root, COLUMNS, _all_rows(root, options))


def _all_rows(root: Path, options: ReadOptions) -> Iterator[Row]:
    train = list(_rows(root, "train", "train", options))
    for index in _held_out([row[COLUMNS.index("label")] for row in train]):
        train[index][COLUMNS.index("split")] = "val"
    yield from train
    yield from _rows(root, "val", "test", options)


def _held_out(labels: list[str]) -> list[int]:
    """The rows of train that become val. They are drawn before any is skipped, so dead links don't change them."""
    from sklearn.model_selection import train_test_split

    classes = set(labels)
    if len(labels) < 2:
        return []
    stratifiable = min(map(labels.count, classes)) > 1 and len(labels) > 10 * (len(classes) - 1)
    strata = labels if stratifiable else None
    return train_test_split(range(len(labels)), test_size=0.1, random_state=_SEED, stratify=strata)[1]


def _rows(root: Path, official: str, split: str, options: ReadOptions) -> Iterator[list[str]]:
    path = root / f"{official}.csv"
    for index, category, claim, document, *urls in named_cells(path, _FIELDS, options):
        images = [
            _on_disk(root, official, side, category.strip(), index.strip()) or url
            for side, url in zip(("claim", "document"), urls, strict=True)
        ]
        yield [index, split, paper_label(path, category, _LABELS), claim, document, *images]


def _on_disk(root: Path, split: str, side: str, category: str, index: str) -> str | None:
    layouts = (
        f"images-{split}/{side}/{index}.jpg",
        f"images-{split}/{side}/{category}/{index}.jpg",
        f"images/{split}/{index}_{side}.jpg",
    )
    return next((layout for layout in layouts if (root / layout).is_file()), None)
