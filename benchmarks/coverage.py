"""How often the 95% intervals cover the true score or difference, how wide they are, and how often the test errs.

    python -m benchmarks.coverage [--trials 1000] [--seed 0] [--score NAME] [--cases held-out|tuned|many-classes]

A width is the interval's mean length over the range that holds the middle 95% of the simulated scores. A false
positive is p < 0.05 for two equally good models.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from benchmarks.populations import HELD_OUT, TUNED, Population, Source
from featurestore.scores import paired_test
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import MACRO_F1, SCORES
from featurestore.scores.score import Score


@dataclass(frozen=True)
class Case:
    """A classifier that knows a row's label with its class's `skill`, and otherwise guesses by the class shares."""

    weights: np.ndarray
    skill: float | tuple[float, ...]
    groups: int  # in the test

    @property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    def skills(self, handicap: float = 0.0) -> np.ndarray:
        """A handicap adds that share to each class's chance of having to guess."""
        return np.clip(1 - (1 - np.broadcast_to(self.skill, len(self.weights))) * (1 + handicap), 0, 1)

    def true_accuracy(self, handicap: float = 0.0) -> float:
        skills = self.skills(handicap)
        return float(self.shares @ (skills + (1 - skills) * self.shares))

    def true_macro_f1(self, handicap: float = 0.0) -> float:
        known = self.shares * self.skills(handicap)
        hits = known + (self.shares - known) * self.shares
        predicted = known + (1 - known.sum()) * self.shares
        return float(np.mean(2 * hits / (self.shares + predicted)))


@dataclass(frozen=True)
class Layout:
    """Rows of a group share their label, and each shares the group's luck with the chance `tie`."""

    sizes: tuple[int, ...]  # a group has one of these at random
    tie: float
    stratified: bool = True  # otherwise each group's label is drawn by the class shares
    mixed: bool = False  # the case's groups become single rows, dealt at random into groups of any labels


CASES = {
    "3 classes": Case(np.ones(3), 0.7, 150),
    "10 classes": Case(np.ones(10), 0.7, 300),
    "77 classes of 2": Case(np.ones(77), 0.8, 154),
    "77 classes of 6": Case(np.ones(77), 0.7, 462),
    "100 classes of 3": Case(np.ones(100), 0.7, 300),
    "500 classes of 3": Case(np.ones(500), 0.7, 1500),
    "1,000 classes of 5": Case(np.ones(1000), 0.7, 5000),
    "50 Zipf classes": Case(1 / np.arange(1, 51), 0.7, 450),
    "3 positives, mostly found": Case(np.array([99, 1]), (0.999, 0.8), 300),
    "3 positives, mostly missed": Case(np.array([99, 1]), (0.999, 0.3), 300),
    "15 positives": Case(np.array([95, 5]), (0.99, 0.8), 300),
    "300 classes of 1": Case(np.ones(300), 0.7, 300),
    "2 classes, nearly faultless": Case(np.ones(2), 0.96, 100),
    "2 classes of 4": Case(np.ones(2), 0.6, 8),
    "200 classes of 3, poor": Case(np.ones(200), 0.3, 600),
    "200 classes of 3, good": Case(np.ones(200), 0.95, 600),
}
LAYOUTS = {
    "rows": Layout((1,), 0.0),
    "unstratified": Layout((1,), 0.0, stratified=False),
    "copies": Layout((4,), 1.0),
    "uneven groups": Layout((1, 2, 3, 6), 0.7),
    "mixed groups": Layout((1, 2, 3, 6), 0.7, mixed=True),
}
HANDICAP = 0.3  # of the second classifier of a pair
# By title: a layout, and for a pair the share of groups in which both classifiers have the same luck.
COLUMNS: dict[str, tuple[Layout, float | None]] = {
    **{name: (layout, None) for name, layout in LAYOUTS.items()},
    "pair: rows": (LAYOUTS["rows"], 0.0),
    "pair: uneven groups": (LAYOUTS["uneven groups"], 0.0),
    "similar pair: rows": (LAYOUTS["rows"], 0.7),
}


@dataclass(frozen=True)
class Result:
    coverage: float
    width: float
    holds_score: bool

    def __str__(self) -> str:
        return f"{self.coverage:.1%}, {self.width:.2f}"


def simulate(
    case: Case, layout: Layout, agreement: float | None, trials: int, seed: int = 0, score: Score = MACRO_F1
) -> Result:
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(case.weights)), np.round(case.shares * case.groups).astype(int))
    scores = []
    bounds = []
    for _ in range(trials):
        if not layout.stratified:
            labels = random.choice(len(case.weights), case.groups, p=case.shares)
        group = np.repeat(np.arange(len(labels)), random.choice(layout.sizes, len(labels)))
        truth = labels[group]
        if layout.mixed:
            truth = random.permutation(labels)
            group = group[: len(labels)]
        luck = _luck(random, group, layout)
        first = Answers(truth, answers(case, truth, luck))
        if agreement is not None:
            same = (random.random(len(labels)) < agreement)[group]
            luck = np.where(same, luck, _luck(random, group, layout))
            second = Answers(truth, answers(case, truth, luck, HANDICAP))
            scores.append(score(first) - score(second))
            bounds.append(score.difference_interval(first, second, group))
        else:
            scores.append(score(first))
            bounds.append(score.interval(first, group))
    true_score = getattr(case, f"true_{score.name}")
    true = true_score() - (0 if agreement is None else true_score(HANDICAP))
    return _result(true, scores, bounds)


def _result(true: float, scores: list[float], bounds: list[tuple[float, float]]) -> Result:
    low, high = np.transpose(bounds)
    return Result(
        coverage=float(np.mean((low <= true) & (true <= high))),
        width=float(np.mean(high - low) / np.ptp(np.quantile(scores, [0.025, 0.975]))),
        holds_score=bool(np.all((low <= scores) & (scores <= high))),
    )


def _luck(random: np.random.Generator, group: np.ndarray, layout: Layout) -> np.ndarray:
    """Two uniform numbers for each row: whether its label is known, and what is guessed if not."""
    of_group = random.random((2, group.max() + 1))[:, group]
    return np.where(random.random(len(group)) < layout.tie, of_group, random.random((2, len(group))))


def answers(case: Case, truth: np.ndarray, luck: np.ndarray, handicap: float = 0.0) -> np.ndarray:
    guesses = np.searchsorted(np.cumsum(case.shares)[:-1], luck[1])
    return np.where(luck[0] < case.skills(handicap)[truth], truth, guesses)


def coverage_of(score: Score, population: Population, trials: int, pair: bool = False) -> Result:
    """Of the first model's interval, or of that of its difference from the worse model."""

    def value(models: list[Answers]) -> float:
        return score(models[0]) - score(models[2]) if pair else score(models[0])

    scores = []
    bounds = []
    while len(scores) < trials:
        models, group = population.test()
        if np.isfinite(found := value(models)):
            scores.append(found)
            bounds.append(
                score.difference_interval(models[0], models[2], group) if pair else score.interval(models[0], group)
            )
    return _result(value(population.models), scores, bounds)


def false_positives(score: Score, population: Population, trials: int) -> float:
    tests = (population.test() for _ in range(trials))
    return float(np.mean([score.p_value(models[0], models[1], group) < 0.05 for models, group in tests]))


def _many_classes(score: Score, trials: int, seed: int) -> str:
    rows = []
    for title, case in CASES.items():
        results = [simulate(case, layout, agreement, trials, seed, score) for layout, agreement in COLUMNS.values()]
        if not all(each.holds_score for each in results):
            raise SystemExit(f"An interval misses its own score in: {title}")
        rows.append([title, *map(str, results)])
    return tabulate(rows, ["Case", *COLUMNS], tablefmt="github")


def _each_score(sources: dict[str, Source], names: list[str], trials: int, seed: int) -> str:
    paired_test.SWAPS = 399  # the test is as valid with fewer
    rows = []
    for title, source in sources.items():
        scores = [SCORES[name] for name in names if source.task in SCORES[name].tasks]
        if not scores:
            continue
        population = Population(source, seed)
        for score in scores:
            results = [coverage_of(score, population, trials, pair) for pair in (False, True)]
            rows.append([score.name, title, *map(str, results), f"{false_positives(score, population, trials):.1%}"])
    rows.sort(key=lambda row: names.index(row[0]))
    return tabulate(rows, ["Score", "Case", "Interval", "Difference", "False positives"], tablefmt="github")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--score", choices=SCORES, action="append")
    parser.add_argument("--cases", choices=["held-out", "tuned", "many-classes"], default="held-out")
    parser.add_argument("--quick", action="store_const", dest="trials", const=10, help="show only that it runs")
    asked = parser.parse_args()
    if asked.cases != "many-classes":
        sources = TUNED if asked.cases == "tuned" else HELD_OUT
        print(_each_score(sources, asked.score or list(SCORES), asked.trials, asked.seed))
        return
    for name in asked.score or [MACRO_F1.name]:
        if not hasattr(Case, f"true_{name}"):
            parser.error("These cases have a true macro_f1 and accuracy alone.")
        print(_many_classes(SCORES[name], asked.trials, asked.seed))


if __name__ == "__main__":
    main()
