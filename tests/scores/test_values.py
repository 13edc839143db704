"""Each score against scikit-learn or SciPy, and each shortcut against scoring again."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from featurestore.errors import InputError
from featurestore.scores.answers import Answers
from featurestore.scores.catalog import SCORES, chance_scores, measure_all, resolve_score

TASKS = ("classes", "multilabel", "regression")
EACH_SCORE = [(task, name) for task in TASKS for name, score in SCORES.items() if task in score.tasks]


def target(task):
    return SimpleNamespace(task=task)


def make_answers(task, rows, seed=0, tied=False, noise_seed=1):
    random = np.random.default_rng(seed)
    noise = np.random.default_rng([seed, noise_seed]).normal(size=(rows, 4))
    rounded = np.round if tied else np.asarray
    if task == "regression":
        truth = rounded(random.normal(1000, 2, rows))
        return Answers(truth, rounded(truth + 2 * noise[:, 0]))
    if task == "classes":
        truth = random.permutation(np.arange(rows) % 7 % 4)
        probabilities = special.softmax(rounded(noise + np.eye(4)[truth]), axis=1)
        return Answers(truth, probabilities.argmax(axis=1), probabilities)
    truth = random.permuted(np.arange(rows)[:, None] < rows * np.array([0.2, 0.3, 0.4, 0.75]), axis=0)
    probabilities = special.expit(rounded(noise + 2 * truth - 1))
    return Answers(truth, probabilities > 0.5, probabilities)


def calibration_error(answers):
    confidence = answers.probabilities.max(axis=1)
    observed, expected = calibration_curve(answers.truth == answers.predicted, confidence, n_bins=15)
    counts = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    return np.average(np.abs(observed - expected), weights=counts[counts > 0])


def reference(task, answers):
    truth, predicted, probabilities = answers.truth, answers.predicted, answers.probabilities
    if task == "regression":
        return {
            "spearman": stats.spearmanr(truth, predicted).statistic,
            "pearson": stats.pearsonr(truth, predicted).statistic,
            "rmse": metrics.root_mean_squared_error(truth, predicted),
            "r2": metrics.r2_score(truth, predicted),
        }
    both = {
        "macro_f1": metrics.f1_score(truth, predicted, average="macro"),
        "accuracy": metrics.accuracy_score(truth, predicted),
        "auroc": metrics.roc_auc_score(truth, probabilities, multi_class="ovr"),
    }
    if task == "classes":
        return both | {
            "log_loss": metrics.log_loss(truth, probabilities),
            "calibration_error": calibration_error(answers),
        }
    return both | {
        "micro_f1": metrics.f1_score(truth, predicted, average="micro"),
        "mean_average_precision": metrics.average_precision_score(truth, probabilities),
        "log_loss": metrics.log_loss(truth.ravel(), probabilities.ravel()),
    }


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_scores_equal_the_references(task, tied):
    for seed, rows in enumerate([12, 57, 400]):
        answers = make_answers(task, rows, seed, tied)
        assert measure_all(answers, target(task)) == pytest.approx(reference(task, answers), abs=1e-10)


def test_a_confident_mistake_costs_what_it_does_in_scikit_learn():
    answers = Answers(np.array([0, 1]), np.array([0, 0]), np.array([[1.0, 0], [1, 0]]))
    assert SCORES["log_loss"](answers) == pytest.approx(metrics.log_loss(answers.truth, answers.probabilities))


def test_a_label_that_no_row_has_or_gets_is_not_averaged():
    answers = make_answers("multilabel", 50)
    wider = Answers(*(np.pad(each, [(0, 0), (1, 0)]) for each in vars(answers).values()))
    for name in ("macro_f1", "micro_f1", "mean_average_precision", "auroc"):
        assert SCORES[name](wider) == pytest.approx(SCORES[name](answers))


def test_constant_predictions_have_no_correlation():
    answers = Answers(np.arange(30.0), np.full(30, 0.1))
    found = measure_all(answers, target("regression"))
    assert found["spearman"] == found["pearson"] == 0
    low, high = SCORES["spearman"].interval(answers)
    assert low < 0 < high


@pytest.mark.parametrize(
    ("task", "answers", "undefined"),
    [
        ("regression", Answers(np.full(7, 0.1), np.arange(7.0)), {"spearman", "pearson", "r2"}),
        ("regression", Answers(np.arange(3.0), np.array([1, np.nan, 2])), {"spearman", "pearson", "rmse", "r2"}),
        ("classes", Answers(np.zeros(4, int), np.zeros(4, int), np.full((4, 2), 0.5)), {"auroc"}),
        (
            "multilabel",
            Answers(np.zeros((4, 2), bool), np.zeros((4, 2), bool), np.full((4, 2), 0.1)),
            {"macro_f1", "micro_f1", "mean_average_precision", "auroc"},
        ),
    ],
)
def test_an_undefined_score_is_left_out_and_claims_nothing(task, answers, undefined):
    assert {name for each, name in EACH_SCORE if each == task} - set(measure_all(answers, target(task))) == undefined
    for name in undefined:
        score = SCORES[name]
        assert score.interval(answers) == score.limits
        assert score.p_value(answers, answers) == 1
        with pytest.raises(InputError, match="which needs"):
            score.require(answers)


def test_a_score_of_another_task_is_refused_with_those_that_fit():
    with pytest.raises(InputError, match="spearman, pearson, rmse, r2"):
        resolve_score("accuracy", target("regression"))


@pytest.mark.parametrize("task", TASKS)
def test_chance_is_what_guessing_scores(task):
    truth = make_answers(task, 20_000).truth
    random = np.random.default_rng(0)
    if task == "regression":
        guesses = Answers(truth, np.full(len(truth), truth.mean()))
    else:
        shares = truth.mean(axis=0) if task == "multilabel" else np.bincount(truth) / len(truth)
        guesses = Answers(truth, random.permuted(truth, axis=0), np.tile(shares, (len(truth), 1)))
    assert chance_scores(truth, target(task)) == pytest.approx(measure_all(guesses, target(task)), abs=0.012)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("task", "name"), EACH_SCORE)
def test_the_quick_jackknife_equals_scoring_again(task, name, tied):
    score = SCORES[name]
    answers = make_answers(task, 60, tied=tied)
    rows = np.arange(60)
    expected = np.array([score(answers.where(rows != row)) for row in rows])
    tolerance = 0.1 * np.abs(expected - score(answers)).max() if name == "spearman" else 1e-9
    assert score._jackknife(answers, rows).without == pytest.approx(expected, abs=tolerance)
