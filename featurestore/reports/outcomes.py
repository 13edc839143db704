"""Every run's answer to every test row, and which of those rows the page has room for."""

import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from featurestore.evaluation.runs.arrays import PREDICTIONS, Predictions
from featurestore.evaluation.runs.run import Run
from featurestore.scores.metrics import NO_ANSWER

MAX_ROWS = 3000
MISTAKES = 12
MAP_ROWS = 600
PER_PAIR = 3
NOT_SCORED = -1


class TestRow(NamedTuple):
    """Runs share a row when all of this agrees, as in the paired test."""

    dataset: str
    split: str
    id: str
    label: str


class Outcomes:
    """Matrices with a line for each run and a column for each row. Rows are shuffled, so the first are a sample."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._rows: dict[TestRow, int] = {}
        self._places: dict[tuple[str, str, bytes], np.ndarray] = {}
        self._answers = {NO_ANSWER: 0}
        read = [self._read(run) for run in runs]
        order = np.random.default_rng(0).permutation(len(self._rows))
        self.predicted = np.full((len(runs), len(order)), NOT_SCORED, np.int32)
        self.confidence = np.full(self.predicted.shape, np.nan)
        columns = np.argsort(order)
        for index, (places, predicted, confidence) in enumerate(read):
            self.predicted[index, columns[places]] = predicted
            self.confidence[index, columns[places]] = confidence
        rows = list(self._rows)
        self.rows = [rows[place] for place in order.tolist()]
        self.truth = self._codes([row.label for row in self.rows])
        self.answers = list(self._answers)
        self.right = self.predicted == self.truth
        self.wrong = (self.predicted != NOT_SCORED) & ~self.right

    def pair_counts(self) -> dict[str, list[list[int]]]:
        """Over all rows. `only[a][b]` counts those that a gets right and b wrong."""
        right = self.right.astype(float)
        wrong = self.wrong.astype(float)
        counts = {"both": right @ right.T, "only": right @ wrong.T, "neither": wrong @ wrong.T}
        return {name: each.astype(int).tolist() for name, each in counts.items()}

    @cached_property
    def mistakes(self) -> list[np.ndarray]:
        """Each run's most confident. With no probabilities, a sample, with wrong answers before missing ones."""
        found = []
        for wrong, predicted, confidence in zip(self.wrong, self.predicted, self.confidence, strict=True):
            rows = np.flatnonzero(wrong)
            unanswered = predicted[rows] == self._answers[NO_ANSWER]
            found.append(rows[np.lexsort([-np.nan_to_num(confidence[rows]), unanswered])[:MISTAKES]])
        return found

    @cached_property
    def shown(self) -> np.ndarray:
        """The rows for the page, the most needed first. Any two runs that disagree have examples among them."""
        pairs = itertools.product(self.right, self.wrong)
        examples = [np.flatnonzero(right & wrong)[:PER_PAIR].copy() for right, wrong in pairs]
        needed = _distinct([*self.mistakes, *examples, np.arange(min(MAP_ROWS, len(self.rows)))])
        disputed = np.flatnonzero(self.right.any(axis=0) & self.wrong.any(axis=0))
        return _distinct([needed, disputed, np.arange(len(self.rows))])[: max(MAX_ROWS, len(needed))]

    def _read(self, run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        scored = Predictions(**run.arrays(PREDICTIONS))  # not `run.predictions`, which would keep them all in memory
        listed = json.dumps([scored.ids.tolist(), scored.labels.tolist()])
        key = (run.dataset, run.test_split, xxh3_128_digest(listed.encode()))
        if key not in self._places:
            rows = (TestRow(*key[:2], *row) for row in zip(scored.ids.tolist(), scored.labels.tolist(), strict=True))
            self._places[key] = np.array([self._rows.setdefault(row, len(self._rows)) for row in rows])
        confidence = np.nan if scored.probabilities is None else scored.probabilities.max(axis=1)
        return self._places[key], self._codes(scored.predicted.tolist()), confidence

    def _codes(self, labels: list[str]) -> np.ndarray:
        for label in sorted(set(labels)):
            self._answers.setdefault(label, len(self._answers))
        return np.fromiter(map(self._answers.__getitem__, labels), np.int32, len(labels))


def _distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(parts)
    return rows[np.sort(np.unique(rows, return_index=True)[1])]
