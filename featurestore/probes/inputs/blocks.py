"""The blocks of numbers that a classifier's matrix is made of. Each is fitted on train rows, and sees no label."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from featurestore.datasets.labels.numbers import Mark, parse
from featurestore.util.arrays.matrices import blocks as row_slices

Vectors = Sequence[np.ndarray]  # a matrix for each stored feature
Cells = Mapping[str, np.ndarray]  # the strings of each table column, with "" for a blank

MOST_CATEGORIES = 1000
LARGEST = 1e30  # beyond it, a number would overflow float32 once it is scaled
FAR = 30  # deviations from train's mean
_CODE = re.compile(r"0[0-9]+")  # such as 007, which is no number


@dataclass(frozen=True, eq=False)
class Block:
    """Columns of the classifier's matrix that share one scale."""

    kind: ClassVar[str]
    share: ClassVar[float] = 1.0  # of the variance that each term of a setup gets
    name: str

    def fit(self, vectors: Vectors, cells: Cells) -> Self:
        """This block, with what it learns from train rows."""
        return self

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        """Its numbers for some rows, before scaling."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Stored(Block):
    """A stored feature's own vectors."""

    kind = "stored"
    feature: int  # its place among the setup's stored features

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        return vectors[self.feature]


@dataclass(frozen=True, eq=False)
class SideBySide(Block):
    """Several stored features as one block, in which a learner can find how they interact."""

    kind = "joined"
    features: Sequence[int]

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        return np.hstack([vectors[place] for place in self.features])


@dataclass(frozen=True, eq=False)
class Cosine(Block):
    """The cosine of two features, as they are stored."""

    kind = "cosine"
    share = 1 / 3
    first: int
    second: int

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        return cosines(vectors[self.first], vectors[self.second])[:, None]


@dataclass(frozen=True, eq=False)
class _Elementwise(Block):
    """Two features, each centred on its train mean and brought to length 1. Pooled states share a large offset."""

    share = 1 / 3
    first: int
    second: int
    centres: np.ndarray = field(default_factory=lambda: np.zeros((2, 1), np.float32))

    def fit(self, vectors: Vectors, cells: Cells) -> Self:
        means = [vectors[place].mean(axis=0, dtype=np.float64) for place in (self.first, self.second)]
        return replace(self, centres=np.array(means, np.float32))

    def directions(self, vectors: Vectors) -> tuple[np.ndarray, np.ndarray]:
        return _unit(vectors[self.first] - self.centres[0]), _unit(vectors[self.second] - self.centres[1])


class Difference(_Elementwise):
    """|u - v|."""

    kind = "difference"

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        first, second = self.directions(vectors)
        return np.abs(first - second)


class Product(_Elementwise):
    """u * v."""

    kind = "product"

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        first, second = self.directions(vectors)
        return first * second


@dataclass(frozen=True, eq=False)
class OfColumn(Block):
    """A block that is made of a column's cells."""

    column: str


@dataclass(frozen=True, eq=False)
class TableColumn(OfColumn):
    """A column of the table: its number, if it holds numbers, then one-hot categories, and last "any other".

    A blank is a category, and so is a word such as "unknown" among numbers. "Any other" stands for the categories
    that train has once or never, and for those past the `MOST_CATEGORIES` commonest.
    """

    kind = "table"
    categories: Sequence[str] = ()
    mean: float | None = None  # None if it holds no numbers
    deviation: float = 1.0
    decimal_comma: bool = False

    def fit(self, vectors: Vectors, cells: Cells) -> Self:
        counts = Counter(cell.strip() for cell in cells[self.column].tolist())
        numbers, decimal_comma = numbers_in(counts)
        words = counts.keys() - numbers.keys() - {""}
        if len(numbers) <= len(words):
            return replace(self, categories=_commonest(counts), mean=None)
        values = np.repeat(list(numbers.values()), [counts.pop(cell) for cell in numbers])
        deviation = float(values.std()) if np.ptp(values) else 1.0
        mean = float(values.mean())
        return replace(self, categories=_commonest(counts), mean=mean, deviation=deviation, decimal_comma=decimal_comma)

    def __call__(self, vectors: Vectors, cells: Cells) -> np.ndarray:
        texts = [cell.strip() for cell in cells[self.column].tolist()]
        places = {category: place for place, category in enumerate(self.categories)}
        one_hot = np.zeros((len(texts), len(places) + 1), np.float32)
        one_hot[np.arange(len(texts)), [places.get(text, -1) for text in texts]] = 1
        if self.mean is None:
            return one_hot
        numbers = _numbers(set(texts), self.decimal_comma)
        values = np.array([numbers.get(text, self.mean) for text in texts])
        one_hot[[text in numbers for text in texts]] = 0
        return np.column_stack([(values - self.mean) / self.deviation, one_hot]).astype(np.float32)

    def outlier_note(self, cells: Cells) -> str | None:
        """A warning, if some number lies so far from train's that it alone decides its row's answer."""
        mean = self.mean
        if mean is None:
            return None
        numbers = _numbers(sorted({cell.strip() for cell in cells[self.column].tolist()}), self.decimal_comma)
        distances = {text: abs(value - mean) / self.deviation for text, value in numbers.items()}
        if max(distances.values(), default=0) <= FAR:
            return None
        farthest = max(distances, key=distances.__getitem__)
        return (
            f"In {self.column}, {farthest!r} lies {distances[farthest]:,.0f} deviations from train's mean, so it can "
            "outweigh all else in its row. If it stands for no value, make it blank."
        )

    def unknown(self, cells: Cells) -> list[str]:
        """The distinct cells that it can only take for "any other"."""
        texts = {cell.strip() for cell in cells[self.column].tolist()}
        numbers = {} if self.mean is None else _numbers(texts, self.decimal_comma)
        return sorted(texts.difference(self.categories, numbers))


def pair_blocks(name: str, first: int, second: int) -> list[Block]:
    """The three blocks of `A~B`, for the features at two places."""
    return [kind(f"{name} ({kind.kind})", first, second) for kind in (Cosine, Difference, Product)]


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The cosine of each row of one matrix with the same row of another. It is 0 for a vector of zeros."""
    found = np.empty(len(first))
    for rows in row_slices(len(first), 8 * first.shape[1]):
        found[rows] = np.einsum("ij,ij->i", _unit(first[rows].astype(float)), _unit(second[rows].astype(float)))
    return found


def numbers_in(texts: Collection[str]) -> tuple[dict[str, float], bool]:
    """The values of the texts that are numbers, and whether more of them are so with a decimal comma."""
    with_point = _numbers(texts, decimal_comma=False)
    with_comma = _numbers(texts, decimal_comma=True)
    return (with_comma, True) if len(with_comma) > len(with_point) else (with_point, False)


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def _numbers(texts: Iterable[str], decimal_comma: bool) -> dict[str, float]:
    """The texts that spell a number, such as -1,250.5 or 35%, with its value."""
    mark: Mark = "comma" if decimal_comma else "point"
    found = {}
    for text in texts:
        number = None if _CODE.fullmatch(text) else parse(text)
        if number and mark in number.marks and abs(value := number.value(mark)) < LARGEST:
            found[text] = value
    return found


def _commonest(counts: Counter[str]) -> list[str]:
    repeated = sorted(cell for cell, count in counts.items() if count > 1)
    return sorted(repeated, key=lambda cell: -counts[cell])[:MOST_CATEGORIES]
