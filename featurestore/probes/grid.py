"""Grids of settings: the paper's, or a user's."""

import itertools
import json
import math
import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from featurestore.errors import InputError
from featurestore.util.schema import located, parse

PAPER_GRID: dict[str, list[Any]] = {
    "lr": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1],
    "batch_size": [32, 64, 128],
    "hidden": [128, 256, 512],
    "dropout": [0.05, 0.1, 0.2, 0.4],
}
LOGISTIC_C = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
MAX_POINTS = 10_000
MAX_HIDDEN = 16_384

Grid = bool | str | os.PathLike[str] | Mapping[str, Any] | None


class Point(NamedTuple):
    """One setting of a neural probe."""

    lr: float = 1e-3
    batch_size: int = 32
    hidden: int = 256
    dropout: float = 0.1


@dataclass
class _ProbeGrid:
    """The values that a neural probe's settings may take."""

    lr: Sequence[Annotated[float, Meta(gt=0, le=sys.float_info.max)]] = ()
    batch_size: Sequence[Annotated[int, Meta(ge=1)]] = ()
    hidden: Sequence[Annotated[int, Meta(ge=1, le=MAX_HIDDEN)]] = ()
    dropout: Sequence[Annotated[float, Meta(ge=0, lt=1)]] = ()


def read_grid(grid: Grid) -> dict[str, list[Any]]:
    """The values to try for each setting. True is the paper's grid, and a path is a TOML or JSON file."""
    if grid is None or isinstance(grid, bool):
        return dict(PAPER_GRID) if grid else {}
    axes = grid if isinstance(grid, Mapping) else _read_file(Path(grid))
    return {name: list(values) if isinstance(values, list | tuple) else [values] for name, values in axes.items()}


def combinations(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination of the settings' values."""
    count = math.prod(map(len, axes.values()))
    if not 0 < count <= MAX_POINTS:
        raise InputError(f"The grid has {count:,} points. Give each setting a value, and make at most {MAX_POINTS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def points(axes: Mapping[str, list[Any]]) -> list[Point]:
    """The distinct points of a neural probe's grid."""
    plain = {name: [_plain(value) for value in values] for name, values in axes.items()}
    with located("The probe's settings"):
        parse(_ProbeGrid, plain)
    return list(dict.fromkeys(Point(**settings) for settings in combinations(axes)))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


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
