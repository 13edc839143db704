"""Scores of how well each label's probabilities rank the rows: AUROC and average precision, averaged over labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featurestore.scores.answers import Answers
from featurestore.scores.intervals import Jackknife, pseudo_values
from featurestore.scores.score import QuickScore


class Ranking(NamedTuple):
    """One label's score, as the mean of a value for each of the rows that carry it: mostly the label's own rows."""

    carriers: np.ndarray
    values: np.ndarray
    effects: Callable[[], np.ndarray]  # for every row, what leaving it out adds to the other carriers' mean


def auroc(positive: np.ndarray, probabilities: np.ndarray) -> Ranking | None:
    """Each row of the rarer side has the share of the other side that it ranks rightly against, as in DeLong's test."""
    if positive.all() or not positive.any():
        return None
    if positive.mean() > 0.5:
        positive = ~positive
        probabilities = -probabilities
    ours = probabilities[positive]
    others = probabilities[~positive]
    values = _share_below(ours, others)

    def effects() -> np.ndarray:
        found = np.zeros(len(positive))
        found[~positive] = (values.mean() - 1 + _share_below(others, ours)) / max(len(others) - 1, 1)
        return found

    return Ranking(np.flatnonzero(positive), values, effects)


def _share_below(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """An equal value counts as half."""
    among = np.sort(among)
    return (among.searchsorted(values, "left") + among.searchsorted(values, "right")) / (2 * len(among))


def average_precision(positive: np.ndarray, probabilities: np.ndarray) -> Ranking | None:
    """Each of the label's rows has the precision among the rows that are at least as likely."""
    if not positive.any():
        return None
    carriers = np.flatnonzero(positive)
    carriers = carriers[np.argsort(probabilities[carriers])]
    ours = probabilities[carriers]
    hits = len(ours) - ours.searchsorted(ours)
    ranks = len(positive) - np.sort(probabilities).searchsorted(ours)
    values = hits / ranks

    def effects() -> np.ndarray:
        # Leaving out a row changes the precision of each carrier that it is not below.
        reached = ours.searchsorted(probabilities, "right")
        others = np.maximum(ranks - 1, 1)
        found = np.append(0, np.cumsum(hits / others - values))[reached] / len(ours)
        losses = (values - 1) / others
        found[carriers] = (np.cumsum(losses)[reached[carriers] - 1] - losses) / max(len(ours) - 1, 1)
        return found

    return Ranking(carriers, values, effects)


@dataclass(frozen=True)
class OverLabels:
    """The measure of a `RankingScore`: the mean over the classes or labels for which a score is defined."""

    of_label: Callable[[np.ndarray, np.ndarray], Ranking | None]

    def __call__(self, answers: Answers) -> float:
        values = [ranking.values.mean() for ranking in self.rankings(answers)]
        return float(np.mean(values)) if values else np.nan

    def rankings(self, answers: Answers) -> Iterator[Ranking]:
        assert answers.probabilities is not None
        for label, column in enumerate(answers.probabilities.T):
            positive = answers.truth[:, label] if answers.multilabel else answers.truth == label
            # A row with no answer has no probabilities.
            ranking = self.of_label(positive, np.fmax(column, 0))
            if ranking is not None:
                yield ranking


@dataclass(frozen=True, kw_only=True)
class RankingScore(QuickScore):
    """It is resampled label by label. That is exact for single rows; a group's rows are taken to add up."""

    measure: OverLabels

    def _outcomes(self, answers: Answers) -> np.ndarray:
        return answers.right.astype(float)

    def _jackknife(self, answers: Answers, group: np.ndarray) -> Jackknife:
        groups = group.max() + 1
        change, vanished, fall, rise = np.zeros((4, groups))
        scores = []
        carriers = 0
        for ranking in self.measure.rankings(answers):
            shares, sums, without = _by_group(ranking, group)
            scores.append(ranking.values.mean())
            carriers += len(ranking.carriers)
            change += without - scores[-1]
            vanished += shares == 1
            fall += sums
            rise += shares - sums
        labels = len(scores)
        value = float(np.mean(scores))
        without = np.divide(
            sum(scores) + change, labels - vanished, out=np.full(groups, value), where=vanished < labels
        )
        bias = (groups - 1) * (without.mean() - value)
        # Under a good ranking, a row that goes wrong seldom falls to the very end.
        depth = min(np.sqrt(1 - value + 1 / carriers), 1)
        if not answers.multilabel:
            depth *= 2  # it also climbs in the ranking of the class that it is taken for
        return Jackknife(value, np.array([bias, 0]), without, depth * fall / labels, rise / labels)

    def _parts(self, answers: Answers, group: np.ndarray) -> np.ndarray:
        """Pseudo-values, weighted by a group's carriers: a label with three rows gives three pieces of evidence."""
        parts = np.zeros(group.max() + 1)
        for ranking in self.measure.rankings(answers):
            shares, _, without = _by_group(ranking, group)
            parts += pseudo_values(ranking.values.mean(), without, shares)
        return parts


def _by_group(ranking: Ranking, group: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's share of a label's carriers, what they add to its score, and the score without them, or else 0."""
    sizes = np.bincount(group)
    carriers = len(ranking.carriers)
    shares = np.bincount(group[ranking.carriers], minlength=len(sizes)) / carriers
    sums = np.bincount(group[ranking.carriers], ranking.values, minlength=len(sizes)) / carriers
    effects = np.bincount(group, ranking.effects()) * (len(group) - 1) / (len(group) - sizes)
    remains = shares < 1
    without = np.zeros(len(sizes))
    without[remains] = (ranking.values.mean() - sums[remains]) / (1 - shares[remains]) + effects[remains]
    return shares, sums, without
