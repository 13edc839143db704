"""Grids of settings: the paper's, or a user's."""

import itertools
import json
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from featurestore.errors import InputError, suggest

PAPER_GRID: dict[str, list[Any]] = {
    "lr": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1],
    "batch_size": [32, 64, 128],
    "hidden": [128, 256, 512],
    "dropout": [0.05, 0.1, 0.2, 0.4],
}
MAX_POINTS = 10_000
MAX_HIDDEN = 16_384

Grid = bool | str | os.PathLike[str] | Mapping[str, Any] | None


class Point(NamedTuple):
    """One setting of a neural probe."""

    lr: float = 1e-3
    batch_size: int = 32
    hidden: int = 256
    dropout: float = 0.1


_RULES = {
    "lr": ("a number above 0", lambda value: 0 < value < math.inf),
    "batch_size": ("a whole number, 1 or more", lambda value: isinstance(value, int) and value >= 1),
    "hidden": (
        f"a whole number from 1 to {MAX_HIDDEN}",
        lambda value: isinstance(value, int) and 0 < value <= MAX_HIDDEN,
    ),
    "dropout": ("at least 0 and below 1", lambda value: 0 <= value < 1),
}


def read_grid(grid: Grid) -> dict[str, list[Any]]:
    """The values to try for each setting. True is the paper's grid, and a path is a TOML or JSON file."""
    if grid is None or isinstance(grid, bool):
        return dict(PAPER_GRID) if grid else {}
    axes = grid if isinstance(grid, Mapping) else _read_file(Path(grid))
    return {name: list(values) if isinstance(values, list | tuple) else [values] for name, values in axes.items()}


def combinations(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    count = math.prod(map(len, axes.values()))
    if not 0 < count <= MAX_POINTS:
        raise InputError(f"The grid has {count:,} points. Give each setting a value, and make at most {MAX_POINTS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def points(axes: Mapping[str, list[Any]]) -> list[Point]:
    for name, values in axes.items():
        if name not in _RULES:
            raise InputError(f"A probe has no setting {name!r}. {suggest(name, _RULES)}")
        rule, holds = _RULES[name]
        for value in values:
            if isinstance(value, bool) or not isinstance(value, int | float) or not holds(value):
                raise InputError(f"{name} must be {rule}, not {value!r}.")
    return list(dict.fromkeys(Point(**settings) for settings in combinations(axes)))


def _read_file(path: Path) -> Mapping[str, Any]:
    example = "A grid file lists values by setting, such as: lr = [1e-3, 1e-2]"
    try:
        text = path.read_text(encoding="utf-8-sig")
        axes = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the grid {path}: {error}\n{example}") from error
    if not isinstance(axes, dict) or not axes:
        raise InputError(f"{path} holds no settings. {example}")
    return axes
