"""What a reader should know of a setup's `table:` columns before trusting its score."""

from collections.abc import Iterator, Sequence

import numpy as np

from featurestore.datasets.labels.giveaways import gives_away
from featurestore.datasets.tasks import Task
from featurestore.evaluation.setups import Joined
from featurestore.probes.inputs.blocks import TableColumn, numbers_in

MOST_RANGES = 40  # into which a column of more numbers is cut
RANGE_ROWS = 5
SLACK = 0.1
FEWEST_ROWS = 30


def cell_notes(task: Task, train: Joined, others: Sequence[Joined]) -> Iterator[str]:
    """Notes on the columns that all but restate the target on train, and on numbers far from train's."""
    for column, cells in train.cells.items():
        if len(train) >= FEWEST_ROWS and gives_away(task, train.labels.tolist(), _values(cells), SLACK):
            yield (
                f"The column {column!r} alone all but gives the target away, so the score says little about "
                "the vectors. Leave it out, unless new rows have it before they have the target."
            )
        block = TableColumn(column, column).fit([], train.cells)
        every = np.concatenate([rows.cells[column] for rows in (train, *others)])
        if note := block.outlier_note({column: every}):
            yield note


def _values(cells: np.ndarray) -> np.ndarray:
    """A code for each row's cell, or for the range that its number lies in."""
    texts = cells.tolist()
    numbers, _ = numbers_in(set(texts))
    codes = {text: code for code, text in enumerate(dict.fromkeys(texts), MOST_RANGES)}
    ranges = min(MOST_RANGES, len(texts) // RANGE_ROWS)
    if len(numbers) > ranges:
        ends = np.quantile([numbers[text] for text in texts if text in numbers], np.arange(1, ranges) / ranges)
        codes.update(zip(numbers, np.searchsorted(ends, list(numbers.values())).tolist(), strict=True))
    return np.array([codes[text] for text in texts])
