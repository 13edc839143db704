"""From stored vectors and table cells to a classifier's matrix. It needs NumPy alone, and is saved as plain arrays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featurestore.probes.inputs.blocks import (
    Block,
    Cells,
    Cosine,
    Difference,
    OfColumn,
    Product,
    SideBySide,
    Stored,
    TableColumn,
)
from featurestore.probes.inputs.texts import Length, Words
from featurestore.util.arrays.matrices import Scaler, build
from featurestore.util.arrays.matrices import blocks as row_slices

DESCRIPTION = "blocks.description"  # the name of the array that holds the blocks as JSON
KINDS: dict[str, type[Block]] = {
    each.kind: each for each in (Stored, SideBySide, Cosine, Difference, Product, TableColumn, Words, Length)
}
ROUNDING = 1e-5  # a block that varies by less than this share of its size is constant
LEAST_SCALE = 0.05  # of a block's usual deviation. Among few rows, some derived number hardly varies by luck.


@dataclass(frozen=True, eq=False)
class Layout:
    """The blocks that a setup makes of its stored features and table columns."""

    feature_widths: tuple[int, ...]  # of the stored features, as they are joined
    blocks: tuple[Block, ...]

    @classmethod
    def joined(cls, widths: Sequence[int]) -> "Layout":
        """Features end to end, as in `A+B`."""
        return cls(tuple(widths), tuple(Stored(f"feature {place + 1}", place) for place in range(len(widths))))

    @property
    def plain(self) -> bool:
        """Whether the matrix is just the stored features, end to end."""
        places = [block.feature if isinstance(block, Stored) else None for block in self.blocks]
        return places == list(range(len(self.feature_widths)))

    @property
    def columns(self) -> list[str]:
        """The table columns that it reads."""
        return list(dict.fromkeys(block.column for block in self.blocks if isinstance(block, OfColumn)))

    def split(self, vectors: np.ndarray) -> list[np.ndarray]:
        """Each stored feature's part of the joined vectors."""
        return np.split(vectors, np.cumsum(self.feature_widths, dtype=int), axis=1)[:-1]

    def fit(self, vectors: np.ndarray, cells: Cells, standardize: bool = False, balance: bool = True) -> "Transform":
        """Learn the blocks and their scales from train rows.

        Args:
            vectors: The stored features of those rows, joined.
            cells: Their strings in each of `columns`.
            standardize: Scale each stored number by its mean and deviation. Derived blocks are always scaled.
            balance: Give every term the same total variance, so that under one penalty or distance a wide block
                doesn't drown a narrow one. A pair's three blocks divide theirs. A plain layout is never balanced.
        """
        if self.plain:
            return Transform(self, self.feature_widths, Scaler.fit(vectors) if standardize else None)
        features = self.split(vectors)
        fitted = replace(self, blocks=tuple(block.fit(features, cells) for block in self.blocks))
        widths = tuple(each.shape[1] for each in fitted.numbers(vectors, cells, slice(1)))
        matrix = Transform(fitted, widths, None)(vectors, cells)
        parts = np.split(matrix, np.cumsum(widths)[:-1], axis=1)
        variance = _common_variance(features, standardize) if balance else None
        scalers = [_scaler(*each, standardize, variance) for each in zip(fitted.blocks, parts, strict=True)]
        mean = np.concatenate([each.mean for each in scalers], dtype=np.float32)
        scale = np.concatenate([each.scale for each in scalers], dtype=np.float32)
        return Transform(fitted, widths, Scaler(mean, scale))

    def numbers(self, vectors: np.ndarray, cells: Cells, rows: slice) -> list[np.ndarray]:
        """Each block's numbers for some rows, before scaling."""
        features = self.split(vectors[rows])
        chosen = {column: cells[column][rows] for column in self.columns}
        return [block(features, chosen) for block in self.blocks]


@dataclass(frozen=True, eq=False)
class Transform:
    """A fitted layout. Call it with the joined stored vectors, and the cells of `layout.columns`."""

    layout: Layout
    widths: tuple[int, ...]  # of its blocks
    scaler: Scaler | None

    def __call__(self, vectors: np.ndarray, cells: Cells | None = None) -> np.ndarray:
        if self.layout.plain:
            return self.scaler(vectors) if self.scaler else vectors

        def make(rows: slice) -> np.ndarray:
            matrix = np.concatenate(self.layout.numbers(vectors, cells or {}, rows), axis=1, dtype=np.float32)
            return (matrix - self.scaler.mean) / self.scaler.scale if self.scaler else matrix

        return build(len(vectors), sum(self.widths), make)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Numeric arrays, for a run's weights. Their names start with "scaler." or "blocks."."""
        arrays = {"scaler.mean": self.scaler.mean, "scaler.scale": self.scaler.scale} if self.scaler else {}
        if self.layout.plain:
            return arrays
        described = []
        for place, block in enumerate(self.layout.blocks):
            own: dict[str, Any] = {}
            for name, value in vars(block).items():
                if isinstance(value, np.ndarray):
                    arrays[f"blocks.{place}.{name}"] = value
                else:
                    own[name] = value
            described.append({"kind": block.kind, "width": self.widths[place], "fields": own})
        return arrays | {DESCRIPTION: np.frombuffer(json.dumps(described).encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], feature_widths: Sequence[int]) -> "Transform":
        """What `to_arrays` saved, given the widths of the run's stored features. Other arrays are ignored."""
        scaler = Scaler(arrays["scaler.mean"], arrays["scaler.scale"]) if "scaler.mean" in arrays else None
        if DESCRIPTION not in arrays:
            return cls(Layout.joined(feature_widths), tuple(feature_widths), scaler)
        described = json.loads(arrays[DESCRIPTION].tobytes())
        blocks = []
        for place, entry in enumerate(described):
            prefix = f"blocks.{place}."
            own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
            blocks.append(KINDS[entry["kind"]](**(entry["fields"] | own)))
        widths = tuple(entry["width"] for entry in described)
        return cls(Layout(tuple(feature_widths), tuple(blocks)), widths, scaler)


def _common_variance(features: Sequence[np.ndarray], standardize: bool) -> float:
    """The total variance of an average stored feature, so that a penalty means what it does on that feature alone."""
    totals = [each.shape[1] if standardize else _total_variance(each, 1) for each in features]
    return float(np.mean(totals)) if any(totals) else 1.0


def _scaler(block: Block, numbers: np.ndarray, standardize: bool, variance: float | None) -> Scaler:
    """One block's scaling, to its share of `variance`, or else to a variance of 1 for each number."""
    width = numbers.shape[1]
    stored = isinstance(block, Stored)
    if stored and not standardize and variance is None:
        return Scaler(np.zeros(width), np.ones(width))
    scaler = Scaler.fit(numbers)
    raw = _total_variance(numbers, 1)
    if raw <= ROUNDING**2 * np.square(scaler.mean, dtype=float).sum():
        return Scaler(scaler.mean, np.ones(width))  # constant, but for rounding
    if isinstance(block, TableColumn) or (stored and not standardize):
        scale = np.ones(width)  # their own scales would blow up the rare categories
    elif stored:
        scale = scaler.scale
    else:
        scale = np.maximum(scaler.scale, LEAST_SCALE * np.sqrt(raw / width))
    total = _total_variance(numbers, scale)
    wanted = width if variance is None else variance * block.share
    return Scaler(scaler.mean, scale * np.sqrt(total / wanted))


def _total_variance(numbers: np.ndarray, scale: np.ndarray | float) -> float:
    mean = numbers.mean(axis=0, dtype=np.float64)
    spans = row_slices(len(numbers), len(mean), 2**22)
    squares = (np.square((numbers[rows] - mean) / scale).sum() for rows in spans)
    return float(sum(squares)) / len(numbers)
