import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from benchmarks import coverage
from featurestore.scores import paired_test as resampling
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import ACCURACY, MACRO_F1
from featurestore.scores.f1 import macro_f1
from featurestore.scores.paired_test import holm
from featurestore.scores.score import Score
from featurestore.scores.targets import CLASSES, Outputs

NAMES = np.array(["a", "b", "c"])
PLAIN_ACCURACY = Score(name="plain", title="plain", measure=ACCURACY.measure)  # resampled the slow way
each_score = pytest.mark.parametrize("score", [MACRO_F1, ACCURACY, PLAIN_ACCURACY], ids=lambda score: score.name)


def answers(truth, *predicted):
    return CLASSES.answers(truth, *map(Outputs, predicted))


def interval(truth, predicted, groups=None, score=MACRO_F1):
    return score.interval(*answers(truth, predicted), groups)


def paired_difference(truth, first, second, groups=None, score=MACRO_F1):
    return score.compare(*answers(truth, first, second), groups)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(["", *"bcde"])), min_size=1, max_size=30))
def test_scores_equal_scikit_learns(pairs):
    truth, predicted = (np.array(column) for column in zip(*pairs, strict=True))
    labels = sorted({*truth, *predicted} - {""})
    found = CLASSES.breakdown(truth, predicted)
    expected = metrics.f1_score(truth, predicted, labels=labels, average=None, zero_division=0)
    assert found["f1"] == pytest.approx(dict(zip(labels, expected, strict=True)))
    assert MACRO_F1(*answers(truth, predicted)) == pytest.approx(expected.mean())
    assert ACCURACY(*answers(truth, predicted)) == pytest.approx(metrics.accuracy_score(truth, predicted))
    confusion = [[found["confusion"].get(row, {}).get(column, 0) for column in labels] for row in labels]
    assert confusion == metrics.confusion_matrix(truth, predicted, labels=labels).tolist()


def test_macro_f1_of_class_numbers_skips_absent_classes():
    truth, predicted = np.array([0, 0, 3, 5]), np.array([0, 3, 3, 1])
    assert macro_f1(truth, predicted) == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))


def simulate(random, groups, size):
    """Two equally good classifiers. Rows of a group share their label, and each classifier's luck."""
    group = np.repeat(np.arange(groups), size)
    truth = random.choice(3, groups, p=[0.5, 0.3, 0.2])[group]
    right = random.random((2, len(group))) < random.beta(1.2, 0.8, (2, groups))[:, group]
    first, second = np.where(right, truth, (truth + random.integers(1, 3, right.shape)) % 3)
    return NAMES[truth], NAMES[first], NAMES[second], group


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "size"), [(168, 1), (56, 3)])
def test_intervals_cover_the_truth_and_equal_classifiers_seldom_differ(groups, size, monkeypatch):
    monkeypatch.setattr(resampling, "SWAPS", 400)
    random = np.random.default_rng(0)
    truth = MACRO_F1(*answers(*simulate(random, 200_000, 1)[:2]))
    trials = [simulate(random, groups, size) for _ in range(600)]
    low, high = np.array([interval(labels, first, group) for labels, first, _, group in trials]).T
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.98
    assert np.mean([paired_difference(*trial)[2] < 0.05 for trial in trials]) <= 0.07


def test_copies_within_a_group_do_not_narrow_the_interval():
    truth, predicted, _, groups = simulate(np.random.default_rng(1), 100, 1)
    copied = [np.repeat(column, 9) for column in (truth, predicted, groups)]
    assert interval(*copied) == pytest.approx(interval(truth, predicted), abs=0.015)
    assert np.ptp(interval(*copied[:2])) < np.ptp(interval(*copied)) / 2


@each_score
def test_p_value_equals_scipys_permutation_test(score):
    truth, first, second, _ = simulate(np.random.default_rng(2), 11, 1)
    codes, *both = (np.searchsorted(NAMES, column) for column in (truth, first, second))
    gap = lambda ours, theirs: score(Answers(codes, ours)) - score(Answers(codes, theirs))  # noqa: E731
    exact = stats.permutation_test(both, gap, permutation_type="samples", n_resamples=np.inf)
    difference, _, p_value = paired_difference(truth, first, second, score=score)
    assert (difference, p_value) == (pytest.approx(exact.statistic), pytest.approx(exact.pvalue, abs=0.02))


@each_score
def test_a_real_difference_is_found(score):
    truth, predicted, _, groups = simulate(np.random.default_rng(3), 60, 2)
    difference, (low, high), p_value = paired_difference(truth, predicted, truth, groups, score)
    assert low < difference < high < 0
    assert p_value < 0.001


@each_score
def test_tests_too_small_to_resample_claim_no_certainty(score):
    truth = NAMES[np.arange(6) % 3]
    assert interval(truth, truth, score=score)[0] <= stats.binomtest(6, 6).proportion_ci().low
    assert interval(truth, truth[::-1], np.zeros(6), score) == (0, 1)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_blocks_of_groups_give_what_the_groups_give(monkeypatch):
    trial = simulate(np.random.default_rng(4), 3000, 6)
    p_value = paired_difference(*trial)[2]
    monkeypatch.setattr(resampling, "MAX_KINDS", 200)
    block_p_value = paired_difference(*trial)[2]
    assert block_p_value != p_value
    assert block_p_value == pytest.approx(p_value, abs=0.08)


@pytest.mark.parametrize("column", ["rows", "uneven groups", "pair: uneven groups"])
@pytest.mark.parametrize(
    "case", ["3 classes", "77 classes of 2", "100 classes of 3", "50 Zipf classes", "3 positives, mostly found"]
)
@pytest.mark.slow
def test_intervals_cover_the_truth_among_many_or_rare_classes(case, column):
    """With so few trials the limits are looser than those that benchmarks/coverage.py meets."""
    result = coverage.simulate(coverage.CASES[case], *coverage.COLUMNS[column], trials=200)
    assert result.holds_score
    assert result.coverage >= 0.92
    assert result.width <= (1.25 if case == "3 classes" else 2.2)


def test_the_simulations_true_score_is_that_of_a_huge_test():
    case = coverage.CASES["50 Zipf classes"]
    random = np.random.default_rng(0)
    truth = random.choice(50, 400_000, p=case.shares)
    predicted = coverage.answers(case, truth, random.random((2, len(truth))), coverage.HANDICAP)
    assert macro_f1(truth, predicted) == pytest.approx(case.true_macro_f1(coverage.HANDICAP), abs=0.004)


@each_score
@given(st.lists(st.tuples(*map(st.sampled_from, ["abc", ["", *"abd"], "bcd", range(6)])), min_size=1, max_size=20))
def test_an_interval_always_holds_its_score(score, rows):
    truth, first, second, groups = map(np.array, zip(*rows, strict=True))
    ours, theirs = answers(truth, first, second)
    low, high = score.interval(ours, groups)
    assert 0 <= low <= score(ours) <= high <= 1 and low < high
    low, high = score.difference_interval(ours, theirs, groups)
    assert low <= score(ours) - score(theirs) <= high


@pytest.mark.parametrize("column", ["unstratified", "uneven groups", "pair: uneven groups"])
@pytest.mark.parametrize("case", ["3 classes", "15 positives", "2 classes, nearly faultless"])
def test_accuracys_intervals_cover_the_truth(case, column):
    result = coverage.simulate(coverage.CASES[case], *coverage.COLUMNS[column], trials=200, score=ACCURACY)
    assert result.coverage >= 0.92
    assert result.width <= 2.2


def test_a_score_with_no_shortcut_gets_about_the_interval_of_one_with():
    truth, predicted, _, groups = simulate(np.random.default_rng(5), 500, 3)
    expected = interval(truth, predicted, groups, ACCURACY)
    assert interval(truth, predicted, groups, PLAIN_ACCURACY) == pytest.approx(expected, abs=0.005)
