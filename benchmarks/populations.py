"""Simulated populations for each task. A test is a sample of their groups, so its true score is the population's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from featurestore.scores.answers import Answers

ROWS = 200_000
HANDICAP = 1.3  # of the worse model's own error
SHARED = 0.7  # the share of a row's variance that is its group's

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
NOISES: dict[str, Draw] = {  # each has mean 0 and variance 1
    "normal": lambda random, shape: random.normal(size=shape),
    "laplace": lambda random, shape: random.laplace(size=shape) / np.sqrt(2),
    "t5": lambda random, shape: random.standard_t(5, shape) / np.sqrt(5 / 3),
    "t3": lambda random, shape: random.standard_t(3, shape) / np.sqrt(3),
    "log-normal": lambda random, shape: (random.lognormal(size=shape) - np.sqrt(np.e)) / np.sqrt(np.e**2 - np.e),
    "outliers": lambda random, shape: (
        random.normal(size=shape) * random.choice([1, 5], shape, p=[0.97, 0.03]) / 1.72**0.5
    ),
}


@dataclass(frozen=True, kw_only=True)
class Source:
    """Rows of a task, with the answers of three models: one, an equally good one, and a worse one."""

    task: ClassVar[str]
    groups: int  # in a test
    sizes: tuple[int, ...] = (1,)  # a group has one of these at random

    def models(self, random: np.random.Generator, group: np.ndarray) -> list[Answers]:
        raise NotImplementedError


def _clustered(random: np.random.Generator, group: np.ndarray, noise: str = "normal", *width: int) -> np.ndarray:
    """Noise of variance 1, most of which a group's rows share."""
    of_group = NOISES[noise](random, (group[-1] + 1, *width))[group]
    if len(group) == group[-1] + 1:
        return of_group
    return np.sqrt(SHARED) * of_group + np.sqrt(1 - SHARED) * NOISES[noise](random, (len(group), *width))


@dataclass(frozen=True, kw_only=True)
class Numbers(Source):
    """The truth is a signal plus noise, and a model sees the signal with an error of its own."""

    task = "regression"
    noise: str = "normal"
    error: float = 0.6  # the deviation of each, beside the signal's 1
    step: float = 0.0  # to which the truth and the predictions are rounded

    def models(self, random: np.random.Generator, group: np.ndarray) -> list[Answers]:
        signal = _clustered(random, group)
        truth, *predicted = (
            self._rounded(signal + self.error * handicap * _clustered(random, group, self.noise))
            for handicap in (1, 1, 1, HANDICAP)
        )
        return [Answers(truth, each) for each in predicted]

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return np.round(values / self.step) * self.step if self.step else values


@dataclass(frozen=True, kw_only=True)
class Labels(Source):
    """A row has each label at its rate. Models see the evidence with an error, and predict each label at its rate."""

    task = "multilabel"
    rates: tuple[float, ...]
    error: float = 0.5

    def models(self, random: np.random.Generator, group: np.ndarray) -> list[Answers]:
        evidence = _clustered(random, group, "normal", len(self.rates))
        bar = special.ndtri(1 - np.array(self.rates))
        found = []
        for error in self.error * np.array([1, 1, HANDICAP]):
            seen = (evidence + error * _clustered(random, group, "normal", len(self.rates))) / np.hypot(1, error)
            probabilities = special.ndtr((seen - bar * np.hypot(1, error)) / error)
            found.append(Answers(evidence > bar, seen > bar, probabilities))
        return found


@dataclass(frozen=True, kw_only=True)
class Classes(Source):
    """Models see a row's class with noise, half of whose variance they share."""

    task = "classes"
    weights: tuple[float, ...]
    margin: float = 2.0
    sharpness: float = 1.0  # at 1, the probabilities are calibrated

    def models(self, random: np.random.Generator, group: np.ndarray) -> list[Answers]:
        classes = len(self.weights)
        shares = np.divide(self.weights, sum(self.weights))
        truth = random.choice(classes, group[-1] + 1, p=shares)[group]
        common = _clustered(random, group, "normal", classes)
        found = []
        for margin in self.margin / np.array([1, 1, HANDICAP]):
            noise = (common + _clustered(random, group, "normal", classes)) / np.sqrt(2)
            logits = margin * (margin * np.eye(classes)[truth] + noise) + np.log(shares)
            found.append(Answers(truth, logits.argmax(axis=1), special.softmax(self.sharpness * logits, axis=1)))
        return found


class Population:
    """Many groups of a source, from which tests are drawn."""

    def __init__(self, source: Source, seed: int, rows: int = ROWS) -> None:
        self.source = source
        self.random = np.random.default_rng(seed)
        self.sizes = self.random.choice(source.sizes, int(rows / np.mean(source.sizes)))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.models = source.models(self.random, np.repeat(np.arange(len(self.sizes)), self.sizes))

    def test(self) -> tuple[list[Answers], np.ndarray]:
        """Each model's answers on a new test, and the rows' groups."""
        chosen = self.random.integers(len(self.sizes), size=self.source.groups)
        sizes = self.sizes[chosen]
        group = np.repeat(np.arange(len(chosen)), sizes)
        rows = (self.starts[chosen] - (np.cumsum(sizes) - sizes))[group] + np.arange(len(group))
        return [model.where(rows) for model in self.models], group


def _zipf(count: int, first: float) -> tuple[float, ...]:
    return tuple(first / np.arange(1, count + 1))


UNEVEN = (1, 2, 3, 6)
# The constants of the intervals were set on these.
TUNED: dict[str, Source] = {
    "normal, 20 rows": Numbers(groups=20),
    "normal, 500 rows": Numbers(groups=500),
    "t3, 200 rows": Numbers(groups=200, noise="t3"),
    "log-normal, 300 rows": Numbers(groups=300, noise="log-normal"),
    "whole numbers, 100 rows": Numbers(groups=100, step=1),
    "t5, 40 groups": Numbers(groups=40, sizes=UNEVEN, noise="t5"),
    "three values, 15 groups": Numbers(groups=15, sizes=(2, 5, 20), step=2.5),
    "5 labels, 40 rows": Labels(groups=40, rates=_zipf(5, 0.5)),
    "5 labels, 500 rows": Labels(groups=500, rates=_zipf(5, 0.5)),
    "20 rare labels, 200 rows": Labels(groups=200, rates=_zipf(20, 0.2)),
    "10 labels, 60 groups": Labels(groups=60, sizes=UNEVEN, rates=_zipf(10, 0.4)),
    "3 classes, 60 rows": Classes(groups=60, weights=(1, 1, 1)),
    "10 classes, overconfident, 500 rows": Classes(groups=500, weights=_zipf(10, 1), sharpness=2),
}
# And were not set on these.
HELD_OUT: dict[str, Source] = {
    "normal, weak model, 12 rows": Numbers(groups=12, error=1.5),
    "Laplace, strong model, 150 rows": Numbers(groups=150, noise="laplace", error=0.2),
    "3% outliers, 400 rows": Numbers(groups=400, noise="outliers"),
    "t3, 1,000 rows": Numbers(groups=1000, noise="t3", error=0.4),
    "few values, 25 groups": Numbers(groups=25, sizes=(1, 4, 12), noise="t5", error=0.8, step=2),
    "3 labels, strong model, 100 rows": Labels(groups=100, rates=(0.8, 0.3, 0.05), error=0.15),
    "12 rare labels, weak model, 300 rows": Labels(groups=300, rates=_zipf(12, 0.1), error=1),
    "6 labels, 20 groups": Labels(groups=20, sizes=(2, 5, 20), rates=_zipf(6, 0.6)),
    "5% positive, 200 rows": Classes(groups=200, weights=(19, 1), margin=1.5),
    "5 classes, 50 groups": Classes(groups=50, sizes=UNEVEN, weights=_zipf(5, 1), sharpness=1.5),
}
