"""Cells that stand on both sides of a split."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from featurestore.datasets.dataset import Dataset
from featurestore.evaluation.groups import row_contents
from featurestore.util.arrays.joins import positions_of

Side = tuple[str, np.ndarray | slice]  # a split, and rows of it
FEWEST_VAL_ROWS = 10


def repeated(dataset: Dataset, columns: Sequence[str], earlier: Side, later: Side) -> dict[str, np.ndarray]:
    """For each column, which later rows have a cell that stands in any of the columns among the earlier rows."""
    seen = [dataset.cell_digests(column, earlier[0])[earlier[1]] for column in columns]
    known = np.concatenate([np.zeros(1, "S16"), *seen])
    return {column: stands_in(dataset.cell_digests(column, later[0])[later[1]], known) for column in columns}


def copies(dataset: Dataset, columns: Sequence[str], earlier: Side, later: Side) -> np.ndarray:
    """Which later rows equal an earlier row in all of the columns."""
    known = row_contents(dataset, earlier[0], columns)[earlier[1]]
    return stands_in(row_contents(dataset, later[0], columns)[later[1]], known)


def stands_in(contents: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which digests are among the known. A blank never is."""
    return (positions_of(contents, known) >= 0) & (contents != b"")


def enough_without(copied: np.ndarray) -> bool:
    """Whether val rows can still choose settings once those that copy a train row are skipped."""
    return int(np.count_nonzero(~copied)) >= min(FEWEST_VAL_ROWS, len(copied) / 2)


def overlap(dataset: Dataset, columns: Sequence[str], sides: Iterable[tuple[Side, Side]]) -> dict[str, int]:
    """How many test rows repeat a train cell, by column."""
    counts: Counter[str] = Counter()
    for train, test in sides:
        counts.update({column: int(rows.sum()) for column, rows in repeated(dataset, columns, train, test).items()})
    return dict(+counts)
