"""Find the images whose cells are no paths here: ids with no file ending, and paths from another machine."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from featurestore.datasets.cells import is_s3, is_url
from featurestore.datasets.images.locations import fresh_digests
from featurestore.datasets.table import Table, factorize
from featurestore.datasets.vocabulary import CLUTTER, IMAGE_ENDINGS
from featurestore.errors import warn

Parts = tuple[str, ...]


class ImageFolder:
    """The images under --image-folder, by name with and without the ending."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder).expanduser().resolve()

    def find(self, cell: str) -> list[str]:
        """The files that a path may stand for: those whose path in the folder ends as the cell does, or vice versa.

        Of those, the ones that agree in the most steps; and of those, the ones that lie least deep.
        """
        *folders, name = (part for part in f"./{cell}".replace("\\", "/").split("/") if part)
        wanted = tuple(folders[1:])
        ranks = {}
        for parts in self._by_name.get(name, ()):
            steps = min(len(wanted), len(parts) - 1)
            if wanted[len(wanted) - steps :] == parts[len(parts) - 1 - steps : -1]:
                ranks[parts] = (steps, -len(parts))
        best = max(ranks.values(), default=None)
        return [str(self.path.joinpath(*parts)) for parts, rank in ranks.items() if rank == best]

    @cached_property
    def _by_name(self) -> dict[str, list[Parts]]:
        found = defaultdict(list)
        for parts in files_under(str(self.path)) if self.path.is_dir() else ():
            if parts[-1].lower().endswith(IMAGE_ENDINGS):
                found[parts[-1]].append(parts)
                found[parts[-1].rpartition(".")[0]].append(parts)
        return found


def files_under(folder: str, parts: Parts = (), above: frozenset[str] = frozenset()) -> Iterator[Parts]:
    """Every file in name order, through links but never around a loop of them."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(CLUTTER):
            continue
        if entry.is_dir():
            yield from files_under(entry.path, (*parts, entry.name), above | {real})
        else:
            yield (*parts, entry.name)


def with_found_images(table: Table, columns: Sequence[str], folder: ImageFolder | None) -> Table:
    """The table with the paths and digests of the missing images that can be found beyond doubt."""
    moved = {}
    for column in columns:
        paths, codes = factorize(table.column(f"path:{column}"))
        present = np.zeros(len(paths), bool)
        present[codes] = table.digests(column) != b""
        files = {path: here for path, here in zip(paths, present, strict=True) if _is_file(path)}
        if found := _found(column, files, folder):
            moved[f"path:{column}"] = pa.array([found.get(path, path) for path in paths], pa.string()).take(codes)
    return fresh_digests(table.replacing(moved), columns) if moved else table


def _is_file(path: str | None) -> bool:
    return bool(path and not is_url(path) and not is_s3(path))


def _found(column: str, files: dict[str, bool], folder: ImageFolder | None) -> dict[str, str]:
    """The file for each missing path that has just one, which no other path claims."""
    missing = [path for path, here in files.items() if not here]
    choices = _with_endings([path for path in missing if not path.lower().endswith(IMAGE_ENDINGS)])
    if folder:
        start = f"{folder.path}/"
        # Where relative paths work, one that doesn't is a missing file, whatever namesakes it has elsewhere.
        relative_work = any(path.startswith(start) and (here or choices.get(path)) for path, here in files.items())
        for path in missing:
            if not choices.get(path) and not (relative_work and path.startswith(start)):
                choices[path] = folder.find(path.removeprefix(start))
    claims = Counter(file for each in choices.values() for file in each)
    claims.update(path for path, here in files.items() if here)
    found = {path: each[0] for path, each in choices.items() if len(each) == 1 and claims[each[0]] == 1}
    if unsure := [path for path, each in choices.items() if each and path not in found]:
        first = choices[unsure[0]]
        why = f"could be {first[0]!r} or {first[1]!r}" if len(first) > 1 else f"and another could both be {first[0]!r}"
        warn(
            f"{len(unsure):,} images in {column!r} can't be told apart, so they count as missing: {unsure[0]!r} {why}."
        )
    return found


def _with_endings(paths: list[str]) -> dict[str, list[str]]:
    """For each path, the images that have it and then a file ending. Each folder is listed once."""
    choices: dict[str, list[str]] = {path: [] for path in paths}
    for folder in {path.rpartition("/")[0] for path in paths}:
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
        for name in names:
            stem = f"{folder}/{name.rpartition('.')[0]}"
            if stem in choices and name.lower().endswith(IMAGE_ENDINGS):
                choices[stem].append(f"{folder}/{name}")
    return choices
