"""The stacking learner, against scikit-learn and by simulation."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer, scale

from featurestore.errors import InputError
from featurestore.probes.stacking import choosing, learners, spectrum
from featurestore.probes.stacking.choosing import choose, ridge_trials
from featurestore.probes.stacking.learners import LOGIT_SCALE, Learners
from featurestore.probes.stacking.losses import blind_logits, curvatures
from featurestore.probes.stacking.problem import Candidate, LabelledRows
from featurestore.probes.stacking.saved import Stack
from featurestore.probes.stacking.shortlist import shortlist
from featurestore.probes.stacking.spectrum import Spectrum
from featurestore.scores.targets import TARGETS


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def candidate(name, numbers, **options):
    return Candidate(name, numbers.shape[1], numbers.__getitem__, ~np.isnan(numbers[:, 0]), **options)


def first_rows(task, truth, count, groups=None):
    groups = np.arange(count) if groups is None else groups
    return LabelledRows(TARGETS[task], np.arange(count), truth[:count].astype(np.float32), groups)


def drawn(random, probabilities):
    """One-hot classes, drawn with these probabilities."""
    return random.multinomial(1, probabilities.astype(float) / probabilities.sum(1, keepdims=True, dtype=float))


def stacked(blocks, rows, **options):
    """The choice, and the outputs for the rows after those that fitted, from the saved arrays."""
    choice = choose([candidate(name, numbers, **options) for name, numbers in blocks.items()], rows)
    stack = Stack.from_arrays(rows.target, choice.fit(rows).to_arrays())
    return choice, stack(np.hstack([blocks[each.name][len(rows) :] for each in choice.candidates]))


def names(choice):
    return {each.name for each in choice.candidates}


@pytest.mark.parametrize("width", [3, 60])
def test_held_out_scores_equal_refitting_without_each_group(width):
    random = np.random.default_rng(0)
    numbers = normal(random, 40, width) + 5
    targets = normal(random, 40, 2)
    groups = random.permutation(np.repeat(np.arange(12), [1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 8, 12]))
    scores = Spectrum(numbers).held_out(targets, groups)(2.0)
    for group in range(12):
        held = groups == group
        expected = Ridge(2.0).fit(numbers[~held], targets[~held]).predict(numbers[held]) - targets[~held].mean(0)
        np.testing.assert_allclose(scores[held], expected, atol=2e-3)


def test_a_block_too_large_to_decompose_is_projected(monkeypatch):
    monkeypatch.setattr(spectrum, "MOST_AXES", 12)
    random = np.random.default_rng(0)
    numbers = normal(random, 80, 6) @ normal(random, 6, 50)
    targets = normal(random, 80, 2)
    np.testing.assert_allclose(Spectrum(numbers).ridge(targets, 5), Ridge(5).fit(numbers, targets).coef_.T, atol=1e-3)


def test_the_kernel_learner_equals_kernel_ridge():
    random = np.random.default_rng(0)
    numbers = normal(random, 50, 8) * 3 + 1
    values = normal(random, 50, 1)
    member = Learners(candidate("a", numbers), first_rows("regression", values, 50), 0).fit("kernel", 0.5)
    kernel = KernelCenterer().fit_transform(rbf_kernel(scale(numbers.astype(float)), gamma=1 / 16))
    expected = KernelRidge(0.5, kernel="precomputed").fit(kernel, values - values.mean()).predict(kernel)
    np.testing.assert_allclose(member(numbers), expected, atol=0.01)


@pytest.mark.parametrize("task", ["classes", "multilabel"])
def test_the_logistic_learner_equals_scikit_learns(task):
    random = np.random.default_rng(0)
    numbers = normal(random, 400, 5)
    truth = drawn(random, softmax(numbers[:, :3], axis=1)).astype(np.float32)
    member = Learners(candidate("a", numbers), first_rows(task, truth, 400), 0).fit("logistic", 4.0)
    found = TARGETS[task].activate(member(numbers) / LOGIT_SCALE + blind_logits(task, truth))
    scaled = scale(numbers.astype(float)) / 5**0.5
    curvature = curvatures(task, truth)
    if task == "classes":
        expected = LogisticRegression(C=1 / (4 * curvature.mean())).fit(scaled, truth.argmax(1)).predict_proba(scaled)
    else:
        fits = [LogisticRegression(C=1 / (4 * curvature.mean())).fit(scaled, truth[:, label]) for label in range(3)]
        expected = np.column_stack([fit.predict_proba(scaled)[:, 1] for fit in fits])
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_it_keeps_the_blocks_that_add_something_and_is_calibrated():
    random = np.random.default_rng(0)
    blocks = {name: normal(random, 6000, 4) for name in ("a", "b", "noise", "more noise")}
    blocks["copy of a"] = blocks["a"] * 2
    blocks["constant"] = np.ones((6000, 3), np.float32)
    true = softmax(blocks["a"][:, :3] + blocks["b"][:, :3] + [1.5, 0, -1], axis=1)
    choice, found = stacked(blocks, first_rows("classes", drawn(random, true), 1000))
    assert names(choice) in ({"a", "b"}, {"copy of a", "b"})
    assert np.abs(found - true[1000:]).mean() < 0.04


def test_it_finds_what_no_linear_learner_can():
    random = np.random.default_rng(0)
    numbers = normal(random, 600, 2)
    labels = (numbers.prod(axis=1) > 0).astype(int)
    _, found = stacked({"a": numbers}, first_rows("classes", np.eye(2)[labels], 300))
    assert np.mean(found.argmax(1) == labels[300:]) > 0.9


def test_rows_of_one_group_do_not_vouch_for_each_other():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 5)
    labels = random.integers(2, size=80)[groups]
    blocks = {"identity": normal(random, 80, 100)[groups]}
    _, found = stacked(blocks, first_rows("classes", np.eye(2)[labels], 250, groups[:250]))
    assert found.max(axis=1).mean() < 0.7


def test_where_a_block_is_absent_the_others_count_more():
    random = np.random.default_rng(0)
    signal = normal(random, 3000, 1)
    rough = signal + normal(random, 3000, 1)
    lacking = random.random(3000) < 0.3
    blocks = {"exact": np.where(lacking[:, None], np.nan, signal).astype(np.float32), "rough": rough}
    values = 1000 + 50 * signal
    choice, found = stacked(blocks, first_rows("regression", values, 1000))
    assert names(choice) == {"exact", "rough"}
    assert r2_score(values[1000:][~lacking[1000:]], found[~lacking[1000:]]) > 0.99
    assert r2_score(values[1000:][lacking[1000:]], found[lacking[1000:]]) > 0.45  # 0.5 is the most possible


def test_rare_and_common_labels_get_their_own_probabilities():
    random = np.random.default_rng(0)
    numbers = normal(random, 3000, 3)
    true = expit(2 * numbers + [0, -2, -5])
    truth = np.column_stack([random.random(true.shape) < true, np.zeros(3000)])
    _, found = stacked({"a": numbers}, first_rows("multilabel", truth, 1000))
    assert np.abs(found[:, :3] - true[1000:]).mean(axis=0).max() < 0.04
    assert found[:, 3].max() < 0.01


def test_a_large_table_chooses_on_a_sample_and_fits_on_all(monkeypatch):
    monkeypatch.setattr(choosing, "MOST_ROWS", 150)
    monkeypatch.setattr(choosing, "SCREEN_ROWS", 60)
    monkeypatch.setattr(choosing, "SCREENED", 3)
    monkeypatch.setattr(learners, "MOST_LANDMARKS", 40)
    random = np.random.default_rng(0)
    blocks = {f"block {number}": normal(random, 3000, 10) for number in range(6)}
    signal = blocks["block 4"].sum(axis=1, keepdims=True)
    choice, found = stacked(blocks, first_rows("regression", signal + 2 * normal(random, 3000, 1), 2500))
    assert len(choice.rows) == 150
    assert choice.candidates[0].name == "block 4"
    assert r2_score(signal[2500:], found) > 0.98  # 150 rows would give 0.97


def test_of_blocks_that_are_as_good_the_cheapest_leads():
    random = np.random.default_rng(0)
    signal = normal(random, 500, 1)
    deep = candidate("deep", signal, cost=30)
    early = candidate("early", signal + 0.1 * normal(random, 500, 1), cost=1)
    poor = candidate("poor", signal + normal(random, 500, 1))
    picks = shortlist(*ridge_trials([deep, poor, early], first_rows("regression", signal, 500)), 2)
    assert picks[0].trial.candidate is early


def test_one_group_is_too_few():
    numbers = normal(np.random.default_rng(0), 10, 2)
    with pytest.raises(InputError, match="too few rows or groups"):
        choose([candidate("a", numbers)], first_rows("regression", numbers[:, :1], 10, np.zeros(10)))


def test_the_rounding_in_a_constant_block_is_no_signal():
    labels = np.arange(72) % 2
    constant = candidate("constant", np.full((72, 5), 0.3, np.float32))
    faint = candidate("faint", normal(np.random.default_rng(0), 72, 1) + np.float32(labels[:, None]), cost=1)
    [best] = shortlist(*ridge_trials([constant, faint], first_rows("classes", np.eye(2)[labels], 72)), 1)
    assert best.trial.candidate is faint


def test_among_200_blocks_of_noise_little_else_than_the_real_one_is_kept():
    strays = []
    for seed in range(3):
        random = np.random.default_rng(seed)
        blocks = {f"block {number}": normal(random, 300, 3) for number in range(200)}
        labels = (blocks["block 7"][:, 0] + random.normal(size=300) > 0).astype(int)
        rows = first_rows("classes", np.eye(2)[labels], 300)
        choice = choose([candidate(*each) for each in blocks.items()], rows)
        assert choice.candidates[0].name == "block 7"
        strays.append(len(choice.candidates) - 1)
    assert np.mean(strays) <= 1
