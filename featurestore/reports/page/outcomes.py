"""How far every run is off on every test row, and which of those rows the page has room for."""

import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from featurestore.evaluation.runs.arrays import PREDICTIONS, Predictions
from featurestore.evaluation.runs.run import Run
from featurestore.scores.answers import UNANSWERED

MAX_ROWS = 3000
MISTAKES = 12
MAP_ROWS = 600
PER_PAIR = 3


class TestRow(NamedTuple):
    """Runs share a row when all of this agrees, as in the paired test."""

    dataset: str
    split: str
    id: str
    label: str


class Outcomes:
    """Matrices with a line for each run and a column for each row. Rows are shuffled, so the first are a sample.

    A row's *error* is 1 for a wrong class, the number of wrong labels, or the distance from the true number. It is NaN
    where a run did not score the row.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._rows: dict[TestRow, int] = {}
        self._places: dict[tuple[str, str, bytes], np.ndarray] = {}
        read = [self._read(run) for run in runs]
        order = np.random.default_rng(0).permutation(len(self._rows))
        columns = np.argsort(order)
        self.errors = np.full((len(runs), len(order)), np.nan)
        self.positions = np.full(self.errors.shape, -1, np.int32)  # in the run's predictions
        self.mistakes = []  # each run's gravest; among equals, a sample
        for index, (places, errors, gravity) in enumerate(read):
            own = columns[places]
            self.errors[index, own] = errors
            self.positions[index, own] = np.arange(len(own))
            wrong = errors > 0
            self.mistakes.append(own[wrong][np.lexsort([own[wrong], -gravity[wrong]])[:MISTAKES]])
        rows = list(self._rows)
        self.rows = [rows[place] for place in order.tolist()]

    def pair_counts(self) -> dict[str, list[list[int]]]:
        """Over all rows. `only[a][b]` counts those where a is less wrong than b, and `neither` equal mistakes."""
        counts: dict[str, list[list[int]]] = {"both": [], "only": [], "neither": []}
        for errors in self.errors:
            equal = errors == self.errors
            counts["both"].append(np.count_nonzero(equal & (errors == 0), axis=1).tolist())
            counts["only"].append(np.count_nonzero(errors < self.errors, axis=1).tolist())
            counts["neither"].append(np.count_nonzero(equal & (errors > 0), axis=1).tolist())
        return counts

    @cached_property
    def shown(self) -> np.ndarray:
        """The rows for the page, the most needed first. Any two runs that disagree have examples among them."""
        examples = [_largest(theirs - ours) for ours, theirs in itertools.permutations(self.errors, 2)]
        needed = _distinct([*self.mistakes, *examples, np.arange(min(MAP_ROWS, len(self.rows)))])
        disputed = np.flatnonzero(np.nanmin(self.errors, axis=0) < np.nanmax(self.errors, axis=0))
        return _distinct([needed, disputed, np.arange(len(self.rows))])[: max(MAX_ROWS, len(needed))]

    def _read(self, run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scored = Predictions(**run.arrays(PREDICTIONS))  # not `run.predictions`, which would keep them all in memory
        listed = json.dumps([scored.ids.tolist(), scored.labels.tolist()])
        key = (run.dataset, run.test_split, xxh3_128_digest(listed.encode()))
        if key not in self._places:
            rows = (TestRow(*key[:2], *row) for row in zip(scored.ids.tolist(), scored.labels.tolist(), strict=True))
            self._places[key] = np.array([self._rows.setdefault(row, len(self._rows)) for row in rows])
        return self._places[key], *_errors(run, scored)


def _errors(run: Run, scored: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Each row's error, and how grave it is. A confident mistake is graver, and a missing answer is the least so."""
    [answers] = run.target.answers(scored.labels, run.outputs(scored))
    if run.task == "regression":
        distances = np.abs(answers.predicted - answers.truth)
        return distances, distances
    wrong = answers.truth != answers.predicted
    if answers.multilabel:
        weights = 1 if answers.probabilities is None else np.abs(answers.probabilities - answers.truth)
        return wrong.sum(axis=1), (wrong * weights).sum(axis=1)
    confidence = np.zeros(len(answers))
    if answers.probabilities is not None:
        confidence = np.nan_to_num(answers.probabilities[np.arange(len(answers)), answers.predicted])
    return wrong, np.where(answers.predicted == UNANSWERED, -1, confidence)


def _largest(gaps: np.ndarray) -> np.ndarray:
    """The rows with the largest gaps above 0. Among equals, the first."""
    rows = np.flatnonzero(gaps > 0)
    if len(rows) > PER_PAIR:
        rows = rows[gaps[rows] >= np.partition(gaps[rows], -PER_PAIR)[-PER_PAIR]]
    return rows[np.argsort(-gaps[rows], kind="stable")[:PER_PAIR]]


def _distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(parts)
    return rows[np.sort(np.unique(rows, return_index=True)[1])]
