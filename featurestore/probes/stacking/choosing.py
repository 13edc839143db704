"""Choose a stack among many blocks, and fit it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.stacking.combiner import Combination, by_pattern, combine, pruned
from featurestore.probes.stacking.learners import Learners, Trial
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.probes.stacking.saved import Stack, activated, combined
from featurestore.probes.stacking.shortlist import shortlist

MOST_ROWS = 20_000  # that choose. The chosen learners are then fitted on all
MOST_SCORES = 2_000_000  # rows times outputs, likewise
SCREEN_ROWS = 1_500
SCREENED = 16  # blocks that go on from a sample to all rows
SHORTLISTED = 8
LEADERS = 2  # blocks that get every learner
SMALL_LEADERS = 4  # where the rows are no more than a sample's
NARROW = 32  # columns, up to which a kernel costs little

Tick = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Choice:
    """The learners that were chosen, with their weights.

    Attributes:
        rows: The rows that chose, with a regression's values standardized.
        tried: The trial that each block had first, on these rows or on a sample of them.
        shift, spread: What standardized the truth.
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
        return activated(self.rows.task, logits * self.spread + self.shift)

    def alone(self, candidate: Candidate) -> np.ndarray:
        """The outputs for `rows` of one block that was kept or shortlisted."""
        own = combine([trial for trial in self.tried if trial.candidate is candidate], self.rows)
        logits = np.tensordot(own.weights, [trial.scores for trial in own.trials], 1) + own.bias
        return activated(self.rows.task, logits * self.spread + self.shift)

    def fit(self, rows: LabelledRows) -> Stack:
        """Fit the chosen learners on any rows. The stack takes `candidates` side by side."""
        rows = _standardized(rows, self.shift, self.spread)
        trials = self.combination.trials
        members = {}
        starts = {}
        start = 0
        for candidate in self.candidates:
            learners = Learners(candidate, rows, self.seed)
            members |= {each: learners.fit(each.kind, each.penalty) for each in trials if each.candidate is candidate}
            starts[candidate] = start
            start += candidate.width
        return Stack(
            rows.task,
            [members[trial] for trial in trials],
            np.array([starts[trial.candidate] for trial in trials]),
            self.weights * self.spread,
            self.biases * self.spread + self.shift,
            self.patterns,
        )


def choose(candidates: Sequence[Candidate], rows: LabelledRows, seed: int = 0, tick: Tick = bool) -> Choice:
    """Try ridge on every block and the other learners on the best, combine them, and drop what adds little.

    `tick` is called after each block.
    """
    rows = rows.sample(max(SCREEN_ROWS, min(MOST_ROWS, MOST_SCORES // rows.truth.shape[1])), seed)
    shift, spread = _location(rows)
    rows = _standardized(rows, shift, spread)
    usable = [candidate for candidate in candidates if rows.can_try(candidate)]
    if not usable:
        raise InputError("Train has too few rows or groups to hold any out. Add rows that share nothing with these.")
    favoured = [candidate for candidate in usable if candidate.favoured]
    remaining = usable
    if len(usable) > SCREENED and len(rows) > 2 * SCREEN_ROWS:
        ranked = screen(usable, rows.sample(SCREEN_ROWS, seed), SCREENED, seed, tick)
        remaining = list(dict.fromkeys([*(candidate for candidate, _ in ranked), *favoured]))
    ridges = {candidate: _ridge(candidate, rows, seed, tick) for candidate in remaining}
    listed = [trial.candidate for trial, _ in shortlist(list(ridges.values()), rows, SHORTLISTED)]
    leaders = [*listed[: LEADERS if len(rows) > SCREEN_ROWS else SMALL_LEADERS], *favoured]
    trials = []
    for candidate in dict.fromkeys([*listed, *favoured]):
        trials += [ridges[candidate], *_further(ridges[candidate], rows, seed, candidate in leaders)]
        tick()
    combination = pruned(combine(trials, rows), rows, len(usable))
    return Choice(rows, combination, *by_pattern(combination, rows), trials, shift, spread, seed)


def screen(
    candidates: Sequence[Candidate], rows: LabelledRows, most: int, seed: int = 0, tick: Tick = bool
) -> list[tuple[Candidate, float]]:
    """The blocks that ridge likes best together, each with its share of what it and those before it explain."""
    rows = _standardized(rows, *_location(rows))
    trials = [_ridge(candidate, rows, seed, tick) for candidate in candidates if rows.can_try(candidate)]
    return [(trial.candidate, gain) for trial, gain in shortlist(trials, rows, most)] if trials else []


def _ridge(candidate: Candidate, rows: LabelledRows, seed: int, tick: Tick) -> Trial:
    trial = Learners(candidate, rows, seed).ridge()
    tick()
    return trial


def _further(ridge: Trial, rows: LabelledRows, seed: int, leads: bool) -> list[Trial]:
    """The trials that a shortlisted block gets besides ridge's."""
    candidate = ridge.candidate
    kernel = not candidate.counts and (leads or candidate.width <= NARROW)
    logistic = leads and rows.task != "regression"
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
