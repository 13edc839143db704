import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from featurestore.probes import resampling
from featurestore.probes.metrics import macro_f1, score
from featurestore.probes.resampling import holm, interval, paired_difference

NAMES = np.array(["a", "b", "c"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(["", *"bcde"])), min_size=1, max_size=30))
def test_scores_equal_scikit_learns(pairs):
    truth, predicted = (np.array(column) for column in zip(*pairs, strict=True))
    labels, scores = sorted({*truth, *predicted} - {""}), score(truth, predicted)
    expected = metrics.f1_score(truth, predicted, labels=labels, average=None, zero_division=0)
    assert scores.f1 == pytest.approx(dict(zip(labels, expected, strict=True)))
    assert scores.macro_f1 == pytest.approx(expected.mean())
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(truth, predicted))
    confusion = [[scores.confusion.get(row, {}).get(column, 0) for column in labels] for row in labels]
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


@pytest.mark.parametrize(("groups", "size"), [(168, 1), (56, 3)])
def test_intervals_cover_the_truth_and_equal_classifiers_seldom_differ(groups, size, monkeypatch):
    monkeypatch.setattr(resampling, "RESAMPLES", 400)
    monkeypatch.setattr(resampling, "SWAPS", 400)
    random = np.random.default_rng(0)
    truth = score(*simulate(random, 200_000, 1)[:2]).macro_f1
    trials = [simulate(random, groups, size) for _ in range(600)]
    low, high = np.array([interval(labels, first, group) for labels, first, _, group in trials]).T
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.98
    assert np.mean([paired_difference(*trial)[2] < 0.05 for trial in trials]) <= 0.07


def test_copies_within_a_group_do_not_narrow_the_interval():
    truth, predicted, _, groups = simulate(np.random.default_rng(1), 100, 1)
    copied = [np.repeat(column, 9) for column in (truth, predicted, groups)]
    assert interval(*copied) == pytest.approx(interval(truth, predicted), abs=0.015)
    assert np.ptp(interval(*copied[:2])) < np.ptp(interval(*copied)) / 2


def test_p_value_equals_scipys_permutation_test():
    truth, first, second, _ = simulate(np.random.default_rng(2), 14, 1)
    codes, *both = (np.searchsorted(NAMES, column) for column in (truth, first, second))
    gap = lambda ours, theirs: macro_f1(codes, ours) - macro_f1(codes, theirs)  # noqa: E731
    exact = stats.permutation_test(both, gap, permutation_type="samples", n_resamples=np.inf)
    difference, _, p_value = paired_difference(truth, first, second)
    assert (difference, p_value) == (pytest.approx(exact.statistic), pytest.approx(exact.pvalue, abs=0.02))


def test_a_real_difference_is_found():
    truth, predicted, _, groups = simulate(np.random.default_rng(3), 60, 2)
    difference, (low, high), p_value = paired_difference(truth, predicted, truth, groups)
    assert low < difference < high < 0
    assert p_value < 0.001


def test_tests_too_small_to_resample_claim_no_certainty():
    truth = NAMES[np.arange(6) % 3]
    assert interval(truth, truth) == pytest.approx(stats.binomtest(6, 6).proportion_ci())
    assert interval(truth, truth[::-1], np.zeros(6)) == (0, 1)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_blocks_of_groups_give_what_the_groups_give(monkeypatch):
    trial = simulate(np.random.default_rng(4), 3000, 6)
    _, bounds, p_value = paired_difference(*trial)
    monkeypatch.setattr(resampling, "MAX_KINDS", 300)
    _, block_bounds, block_p_value = paired_difference(*trial)
    assert block_bounds != bounds
    assert (block_bounds, block_p_value) == (pytest.approx(bounds, abs=0.003), pytest.approx(p_value, abs=0.08))
