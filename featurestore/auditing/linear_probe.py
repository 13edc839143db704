"""The cheap classifier that an audit asks, for any task."""

from collections.abc import Sequence

import numpy as np

from featurestore.evaluation.fitting import Labelled, Learner
from featurestore.evaluation.setups import Joined, Setup
from featurestore.probes.linear import Logistic
from featurestore.probes.ridge import Ridge
from featurestore.scores.score import Score
from featurestore.scores.targets import TARGETS

MAX_FIT_ROWS = 20_000
MAX_ITERATIONS = 1000


def linear_learner(setup: Setup, score: Score, costs: Sequence[float]) -> Learner:
    """Logistic regression with these values of C, or for numbers ridge with the same penalties."""
    target = TARGETS[setup.dataset.task]
    layout = setup.layout(setup.splits[0])
    classifier = Ridge([1 / cost for cost in costs]) if target.task == "regression" else Logistic(costs, MAX_ITERATIONS)
    return Learner(classifier, True, layout.feature_widths, target, score, layout.blocks)


def read_sample(parts: Sequence[Joined]) -> Labelled:
    """The rows of one or more splits, sampled evenly down to `MAX_FIT_ROWS`."""
    share = MAX_FIT_ROWS / sum(map(len, parts))
    random = np.random.default_rng(0)
    sampled = [rows.where(random.random(len(rows)) < share) for rows in parts]
    sampled = [rows for rows in sampled if len(rows)]
    return Labelled(
        np.concatenate([rows.vectors() for rows in sampled]),
        np.concatenate([rows.labels for rows in sampled]),
        {column: np.concatenate([rows.cells[column] for rows in sampled]) for column in parts[0].cells},
    )
