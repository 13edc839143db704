"""Cells that stand on both sides of a split."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from featurestore.datasets.dataset import Dataset

Side = tuple[str, np.ndarray | slice]  # a split, and rows of it


def repeated(dataset: Dataset, columns: Sequence[str], earlier: Side, later: Side) -> dict[str, np.ndarray]:
    """For each column, which later rows have a cell that stands in any of the columns among the earlier rows."""
    seen = [dataset.cell_digests(column, earlier[0])[earlier[1]] for column in columns]
    known = np.unique(np.concatenate([np.zeros(1, "S16"), *seen]))
    cells = {column: dataset.cell_digests(column, later[0])[later[1]] for column in columns}
    nearest = {column: known[np.searchsorted(known, each, side="right") - 1] for column, each in cells.items()}
    return {column: (each == nearest[column]) & (each != b"") for column, each in cells.items()}


def overlap(dataset: Dataset, columns: Sequence[str], sides: Iterable[tuple[Side, Side]]) -> dict[str, int]:
    """How many test rows repeat a train cell, by column."""
    counts: Counter[str] = Counter()
    for train, test in sides:
        counts.update({column: int(rows.sum()) for column, rows in repeated(dataset, columns, train, test).items()})
    return dict(+counts)
