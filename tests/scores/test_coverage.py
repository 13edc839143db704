"""The intervals and paired tests of each task's scores. benchmarks/coverage.py has the tighter, slower checks."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

from benchmarks import coverage
from benchmarks.populations import TUNED, Population
from featurestore.scores import paired_test
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import SCORES
from tests.scores.test_values import EACH_SCORE, make_answers


@cache
def population(case):
    return Population(TUNED[case], seed=7, rows=30_000)


@pytest.mark.parametrize(
    ("name", "case", "widest"),
    [
        ("spearman", "whole numbers, 100 rows", 1.3),
        ("spearman", "t3, 200 rows", 1.3),
        ("rmse", "log-normal, 300 rows", 2),
        ("rmse", "t5, 40 groups", 2),
        ("macro_f1", "20 rare labels, 200 rows", 2),
        ("micro_f1", "10 labels, 60 groups", 1.3),
    ],
)
def test_intervals_cover_the_truth_on_awkward_data(name, case, widest):
    population(case).random = np.random.default_rng(0)
    result = coverage.coverage_of(SCORES[name], population(case), trials=300)
    assert result.holds_score
    assert result.coverage >= 0.92
    assert result.width <= widest


@pytest.mark.parametrize(("task", "name"), EACH_SCORE)
def test_copies_in_a_group_add_no_certainty(task, name):
    answers = make_answers(task, 200)
    groups = np.repeat(np.arange(200), 9)
    width = np.ptp(SCORES[name].interval(answers))
    assert np.ptp(SCORES[name].interval(answers.where(groups), groups)) == pytest.approx(width, rel=0.2)


@pytest.mark.parametrize(("task", "name"), EACH_SCORE)
def test_a_real_difference_is_found_and_a_model_equals_itself(task, name, monkeypatch):
    monkeypatch.setattr(paired_test, "SWAPS", 199)
    score = SCORES[name]
    good = make_answers(task, 600)
    other = make_answers(task, 600, seed=1)
    blind = Answers(good.truth, other.predicted, other.probabilities)
    difference, (low, high), p_value = score.compare(good, blind)
    assert low < difference < high
    assert score.merit(low) > 0 and score.merit(high) > 0
    assert p_value == 1 / 200
    assert score.compare(good, good).p_value == 1


@pytest.mark.parametrize(("task", "name"), [("regression", "rmse"), ("regression", "r2"), ("multilabel", "micro_f1")])
def test_the_p_value_equals_scipys_permutation_test(task, name):
    score = SCORES[name]
    first, second = (make_answers(task, 8, noise_seed=seed) for seed in (1, 2))
    both = np.concatenate([first.predicted, second.predicted])

    def gap(ours, theirs):
        return score(Answers(first.truth, both[ours])) - score(Answers(first.truth, both[theirs]))

    exact = stats.permutation_test(np.arange(16).reshape(2, 8), gap, permutation_type="samples", n_resamples=np.inf)
    assert score.p_value(first, second) == pytest.approx(exact.pvalue, abs=0.02)


@pytest.mark.parametrize("name", ["spearman", "pearson"])
def test_a_correlations_test_does_not_depend_on_a_models_scale(name):
    first, second = (make_answers("regression", 80, noise_seed=seed) for seed in (1, 2))
    stretched = Answers(second.truth, 50 * second.predicted - 7)
    assert SCORES[name].p_value(first, stretched) == pytest.approx(SCORES[name].p_value(first, second), abs=0.02)
