"""A folder of images: CLASS/IMAGE, or SPLIT/CLASS/IMAGE."""

import os
from collections.abc import Iterator
from pathlib import Path

from featurestore.datasets.readers.source import Source
from featurestore.datasets.vocabulary import IMAGE_ENDINGS
from featurestore.errors import InputError, warn
from featurestore.util.names import usual_split

_CLUTTER = (".", "__MACOSX", "Thumbs.db", "desktop.ini")


def read(folder: Path) -> Source:
    files = list(_files(str(folder), (), frozenset()))
    images = [parts for parts in files if parts[-1].lower().endswith(IMAGE_ENDINGS)]
    if not images:
        raise InputError(
            f"{folder} holds no images. Name a table file instead, or give --format mocheg or --format factify2."
        )
    _refuse_published(folder, files)
    if others := [parts for parts in files if not parts[-1].lower().endswith(IMAGE_ENDINGS)]:
        warn(f"Skipped {len(others):,} files that are not named as images, such as {'/'.join(others[0])!r}.")
    if not _has_splits(folder, images):
        return Source(folder, ["id", "label", "image"], (_row(parts, parts) for parts in images))
    rows = ([parts[0], *_row(parts, parts[1:])] for parts in images)
    return Source(folder, ["split", "id", "label", "image"], rows)


def _refuse_published(folder: Path, files: list[tuple[str, ...]]) -> None:
    """Refuse Mocheg and Factify2, whose image folders would pass for classes."""
    names = {parts[-1] for parts in files}
    if "Corpus2.csv" in names:
        raise InputError(f"{folder} looks like Mocheg, not like class folders. Give --format mocheg.")
    if "train.csv" in names and any(part in ("images", "images-train") for parts in files for part in parts[:-1]):
        raise InputError(f"{folder} has tables, not class folders. Name them as train=FILE, or give --format factify2.")


def _has_splits(folder: Path, images: list[tuple[str, ...]]) -> bool:
    """A folder called test may be a class; it is a split beside train, or when all folders are named as splits."""
    tops = {usual_split(parts[0]) for parts in images}
    if "train" not in tops and None in tops:
        return False
    if None in tops and not any(len(parts) > 2 for parts in images if usual_split(parts[0]) == "train"):
        return False  # trains, among other vehicles
    if loose := next((parts[0] for parts in images if len(parts) == 1), None):
        raise InputError(f"{folder / loose} stands beside the split folders. Move it into one, or remove it.")
    return True


def _row(path: tuple[str, ...], within_split: tuple[str, ...]) -> list[str]:
    return ["/".join(within_split), within_split[0] if len(within_split) > 1 else "", "/".join(path)]


def _files(folder: str, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[tuple[str, ...]]:
    """Every file in name order, through links but never around a loop of them."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(_CLUTTER):
            continue
        if entry.name != entry.name.encode(errors="replace").decode():
            raise InputError(f"The name of {entry.path!a} is not UTF-8. Rename it.")
        if entry.is_dir():
            yield from _files(entry.path, (*parts, entry.name), above | {real})
        else:
            yield (*parts, entry.name)
