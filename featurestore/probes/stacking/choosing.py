"""Choose a stack among many blocks, and fit it."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.stacking.combiner import Combination, by_pattern, combine, pruned
from featurestore.probes.stacking.learners import Learners, Trial
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.probes.stacking.saved import Stack, combined
from featurestore.probes.stacking.shortlist import shortlist

MOST_ROWS = 20_000  # that choose. The chosen learners are then fitted on all
MOST_SCORES = 2_000_000  # rows times outputs, likewise
ROWS_A_CLASS = 10  # that choose even so
SCREEN_ROWS = 1_500
SCREENED = 16  # blocks that go on from a sample to all rows
SHORTLISTED = 8
LEADERS = 2  # blocks that get every learner
SMALL_LEADERS = 4  # where the rows are no more than a sample's
LOGISTIC_WORK = 5e8  # rows times columns times outputs, beyond which only the best block gets logistic regression
NARROW = 32  # columns, up to which a kernel costs little

Tick = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Choice:
    """The learners that were chosen, with their weights.

    Attributes:
        rows: The rows that chose, with a regression's values standardized.
        tried: Every trial on these rows.
        shift, spread: What standardized the truth.
        hurried: Whether the deadline left some trials out.
    """

    rows: LabelledRows
    combination: Combination
    weights: np.ndarray
    biases: np.ndarray
    patterns: np.ndarray
    tried: list[Trial]
    shift: float
    spread: float
    seed: int
    hurried: bool

    @property
    def candidates(self) -> list[Candidate]:
        """The blocks that it keeps, the weightiest first."""
        return self.combination.candidates

    def held_out(self) -> np.ndarray:
        """Its outputs for `rows`. They flatter it, since the same rows chose its blocks."""
        trials = self.combination.trials
        scores = np.stack([trial.scores for trial in trials])
        present = np.column_stack([self.rows.having(trial.candidate) for trial in trials])
        logits = combined(scores, present, self.weights, self.biases, self.patterns)
        return self.rows.target.activate(logits * self.spread + self.shift)

    def alone(self, candidates: Collection[Candidate]) -> np.ndarray | None:
        """The outputs for `rows` of just some blocks, or None if none was tried on them all."""
        trials = [trial for trial in self.tried if trial.candidate in candidates]
        if not trials:
            return None
        own = combine(trials, self.rows)
        logits = np.tensordot(own.weights, np.stack([trial.scores for trial in own.trials]), 1) + own.bias
        return self.rows.target.activate(logits * self.spread + self.shift)

    def fit(self, rows: LabelledRows) -> Stack:
        """Fit the chosen learners on any rows. The stack takes `candidates` side by side."""
        rows = _standardized(rows, self.shift, self.spread)
        trials = self.combination.trials
        same_rows = np.array_equal(rows.numbers, self.rows.numbers)
        members = {}
        starts = {}
        start = 0
        for candidate in self.candidates:
            learners = Learners(candidate, rows, self.seed)
            for trial in (each for each in trials if each.candidate is candidate):
                members[trial] = trial.member if same_rows and trial.member else learners.fit(trial.kind, trial.penalty)
            starts[candidate] = start
            start += candidate.width
        return Stack(
            rows.target,
            [members[trial] for trial in trials],
            np.array([starts[trial.candidate] for trial in trials]),
            self.weights * self.spread,
            self.biases * self.spread + self.shift,
            self.patterns,
        )


def choose(
    candidates: Sequence[Candidate],
    rows: LabelledRows,
    seed: int = 0,
    tick: Tick = bool,
    deadline: float = math.inf,
    searched: int = 0,
) -> Choice:
    """Try ridge on every block and the other learners on the best, combine them, and drop what adds little.

    `tick` is called after each block. Past the `deadline`, by `time.monotonic`, no further trial is begun.
    `searched` is the number of blocks from which the speculative ones were picked, if they were.
    """
    outputs = rows.truth.shape[1]
    rows = rows.sample(min(MOST_ROWS, max(MOST_SCORES // outputs, ROWS_A_CLASS * outputs)), seed)
    shift, spread = _location(rows)
    rows = _standardized(rows, shift, spread)
    usable = _usable(candidates, rows)
    favoured = [candidate for candidate in usable if candidate.favoured]
    remaining = usable
    if len(usable) > SCREENED and len(rows) > 2 * SCREEN_ROWS:
        screened = _listed(*ridge_trials(usable, rows.sample(SCREEN_ROWS, seed), seed, tick, deadline), SCREENED)
        # What costs nothing to get may need many rows to show its worth, as words do.
        free = [candidate for candidate in usable if candidate.counts]
        remaining = list(dict.fromkeys([*screened, *favoured, *free]))
    ridges = {trial.candidate: trial for trial in _ridges(remaining, rows, seed, tick, deadline)}
    listed = _listed(list(ridges.values()), rows, SHORTLISTED)
    leaders = [*listed[: LEADERS if len(rows) > SCREEN_ROWS else SMALL_LEADERS], *favoured]
    trials = []
    hurried = len(ridges) < len(remaining)
    for candidate in filter(ridges.__contains__, dict.fromkeys([*listed, *favoured])):
        trials.append(ridges[candidate])
        hurried = hurried or time.monotonic() > deadline
        if not hurried:
            trials += _further(ridges[candidate], rows, seed, leaders)
            tick()
    combination = pruned(
        combine(trials, rows), rows, sum(not each.speculative for each in usable), max(searched, len(usable))
    )
    tried = list(dict.fromkeys([*trials, *ridges.values()]))
    return Choice(rows, combination, *by_pattern(combination, rows), tried, shift, spread, seed, hurried)


def ridge_trials(
    candidates: Sequence[Candidate], rows: LabelledRows, seed: int = 0, tick: Tick = bool, deadline: float = math.inf
) -> tuple[list[Trial], LabelledRows]:
    """Ridge's trial of each block that can have one, and the rows to give `shortlist` with them."""
    rows = _standardized(rows, *_location(rows))
    return list(_ridges(_usable(candidates, rows), rows, seed, tick, deadline)), rows


def _listed(trials: Sequence[Trial], rows: LabelledRows, most: int) -> list[Candidate]:
    """The shortlist of all blocks and that of the usual ones, in turns, so that luck can't crowd those out."""
    usual = [trial for trial in trials if not trial.candidate.speculative]
    lists = [shortlist(trials, rows, most), shortlist(usual, rows, most) if usual else []]
    return list(dict.fromkeys(pick.trial.candidate for picks in zip_longest(*lists) for pick in picks if pick))


def _usable(candidates: Sequence[Candidate], rows: LabelledRows) -> list[Candidate]:
    usable = [candidate for candidate in candidates if rows.can_try(candidate)]
    if not usable:
        raise InputError("Train has too few rows or groups to hold any out. Add rows that share nothing with these.")
    return usable


def _ridges(
    candidates: Sequence[Candidate], rows: LabelledRows, seed: int, tick: Tick, deadline: float
) -> Iterator[Trial]:
    """Ridge's trial of the first block, and of as many more as there is time for."""
    for candidate in candidates:
        yield Learners(candidate, rows, seed).ridge()
        tick()
        if time.monotonic() > deadline:
            return


def _further(ridge: Trial, rows: LabelledRows, seed: int, leaders: Sequence[Candidate]) -> list[Trial]:
    """The trials that a shortlisted block gets besides ridge's."""
    candidate = ridge.candidate
    leads = candidate in leaders
    affordable = candidate is leaders[0] or rows.truth.size * candidate.width <= LOGISTIC_WORK
    kernel = not candidate.counts and (leads or candidate.width <= NARROW)
    logistic = leads and affordable and rows.task != "regression"
    if not (kernel or logistic):
        return []
    learners = Learners(candidate, rows, seed)
    trials = [learners.kernel()] if kernel else []
    if logistic:
        trials.append(learners.logistic(ridge.penalty))
    return trials


def _location(rows: LabelledRows) -> tuple[float, float]:
    """The mean and deviation of a regression's values. Classes and labels stay as they are."""
    if rows.task != "regression":
        return 0.0, 1.0
    return float(rows.truth.mean()), float(rows.truth.std()) or 1.0


def _standardized(rows: LabelledRows, shift: float, spread: float) -> LabelledRows:
    return replace(rows, truth=((rows.truth - shift) / spread).astype(np.float32))
