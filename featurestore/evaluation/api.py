"""The evaluators. Each takes a store and setups; with none, it takes each stored feature."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from featurestore.datasets.tasks import Task
from featurestore.errors import InputError, warn
from featurestore.evaluation.evaluate import Names, Options, evaluate
from featurestore.evaluation.questions.question import Columns, Shots, Where
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location
from featurestore.probes.classifier import Classifier
from featurestore.probes.grid import LOGISTIC_C, Grid, read_grid
from featurestore.util.arguments import public

K = 7
FEW_SHOT_K = (1, 3, 5, 7)  # a class with few rows can't win a larger vote
RIDGE_ALPHA = (0.01, 0.1, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3, 1e4, 3e4, 1e5, 1e6)


@public
def knn(
    store: Location,
    *setups: str,
    k: int | Sequence[int] | None = None,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    weights: Literal["uniform", "distance"] = "uniform",
    approximate: bool = False,
    device: str | None = None,
    standardize: bool = False,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    shots: Shots = (),
    draws: int | None = None,
    cv: int | None = None,
    by: Columns = (),
    where: Where = (),
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups by the vote of their nearest train rows, which are found exactly unless asked otherwise.

    Args:
        store: A store, or its path.
        *setups: Features, pairs `A~B` and columns `table:COL`, joined by `+`. With none, each stored feature is one.
        k: How many neighbours vote. Among several values, val chooses. By default 7, or with `shots` 1 to 7.
        metric: The distance.
        weights: Equal votes, or votes weighted by 1/distance.
        approximate: Search 100,000 train rows or more through a cached index. The run's notes give its recall.
        device: "cpu", "cuda" or "cuda:N". By default a GPU is used for large searches.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        shots: Learn from only so many rows of each class or label, or of numbers so many in all. Each is a run.
        draws: How many times those rows are drawn. By default, 10.
        cv: Cross-validate the rows of train and val in so many folds, with groups kept whole.
        by: Also score the test rows by their cells in these columns.
        where: Use only the rows of every split that pass these filters, each written as `COL=VALUE`.
        dataset: Needed when the store holds several.
        models: With no setups, only the features of these models.
        inputs: With no setups, only the features of these inputs.
        seed: Sets held-out rows, weights and shuffles.
        control: Also run on shuffled labels.
        reuse: Take a saved run of the same versions, labels and options, if there is one.

    Returns:
        A saved run for each setup, the best on val first.

    Example:
        ```python
        print(featurestore.knn(store, "minilm:claim", k=[1, 3]))
        ```
    """
    from featurestore.probes.knn import Knn

    options = Options.among(locals())
    if k is None:
        k = FEW_SHOT_K if options.questions[0].shots else K
    return evaluate(store, setups, Knn(_several(k), metric, weights, device, approximate), options)


@public
def svm(
    store: Location,
    *setups: str,
    c: float | Sequence[float] = 1.0,
    max_iter: int = 1000,
    class_weight: Literal["balanced"] | None = None,
    standardize: bool = False,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    shots: Shots = (),
    draws: int | None = None,
    cv: int | None = None,
    by: Columns = (),
    where: Where = (),
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups with a linear SVM, each class against the rest. For numbers, it is a support vector regression.

    Args:
        store: A store, or its path.
        *setups: Features, pairs `A~B` and columns `table:COL`, joined by `+`. With none, each stored feature is one.
        c: The cost of an error; lower is smoother. Among several values, val chooses.
        max_iter: The solver's limit.
        class_weight: With "balanced", a rare class weighs as much as a common one.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        shots: Learn from only so many rows of each class or label, or of numbers so many in all. Each is a run.
        draws: How many times those rows are drawn. By default, 10.
        cv: Cross-validate the rows of train and val in so many folds, with groups kept whole.
        by: Also score the test rows by their cells in these columns.
        where: Use only the rows of every split that pass these filters, each written as `COL=VALUE`.
        dataset: Needed when the store holds several.
        models: With no setups, only the features of these models.
        inputs: With no setups, only the features of these inputs.
        seed: Sets held-out rows, weights and shuffles.
        control: Also run on shuffled labels.
        reuse: Take a saved run of the same versions, labels and options, if there is one.

    Returns:
        A saved run for each setup, the best on val first.

    Example:
        ```python
        print(featurestore.svm(store, "minilm:claim+siglip-base:claim_image"))
        ```
    """
    from featurestore.probes.linear import Svm

    classifier = Svm(_several(c), max_iter, class_weight)

    def for_task(found: Task) -> Classifier:
        _check_class_weight(class_weight, found)
        return classifier

    return evaluate(store, setups, for_task, Options.among(locals()))


@public
def logistic(
    store: Location,
    *setups: str,
    c: float | Sequence[float] = LOGISTIC_C,
    max_iter: int = 1000,
    class_weight: Literal["balanced"] | None = None,
    standardize: bool = True,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    shots: Shots = (),
    draws: int | None = None,
    cv: int | None = None,
    by: Columns = (),
    where: Where = (),
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups with logistic regression: multinomial, or one for each label. For numbers, it runs `ridge`.

    Args:
        store: A store, or its path.
        *setups: Features, pairs `A~B` and columns `table:COL`, joined by `+`. With none, each stored feature is one.
        c: The cost of an error; lower is smoother. Among several values, val chooses.
        max_iter: The solver's limit.
        class_weight: With "balanced", a rare class weighs as much as a common one.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        shots: Learn from only so many rows of each class or label, or of numbers so many in all. Each is a run.
        draws: How many times those rows are drawn. By default, 10.
        cv: Cross-validate the rows of train and val in so many folds, with groups kept whole.
        by: Also score the test rows by their cells in these columns.
        where: Use only the rows of every split that pass these filters, each written as `COL=VALUE`.
        dataset: Needed when the store holds several.
        models: With no setups, only the features of these models.
        inputs: With no setups, only the features of these inputs.
        seed: Sets held-out rows, weights and shuffles.
        control: Also run on shuffled labels.
        reuse: Take a saved run of the same versions, labels and options, if there is one.

    Returns:
        A saved run for each setup, the best on val first.

    Example:
        ```python
        best = featurestore.logistic(store, "minilm:claim", "minilm:evidence", score="accuracy")[0]
        best.setup, best.accuracy, best.interval
        ```
    """
    from featurestore.probes.linear import Logistic
    from featurestore.probes.ridge import Ridge

    classifier = Logistic(_several(c), max_iter, class_weight)

    def for_task(found: Task) -> Classifier:
        _check_class_weight(class_weight, found)
        if found != "regression":
            return classifier
        warn("The labels are numbers, which logistic regression can't predict, so `ridge` is fitted in its place.")
        costs = classifier.options["C"]
        return Ridge(RIDGE_ALPHA if tuple(costs) == LOGISTIC_C else [1 / (2 * cost) for cost in costs])

    return evaluate(store, setups, for_task, Options.among(locals()))


@public
def ridge(
    store: Location,
    *setups: str,
    alpha: float | Sequence[float] = RIDGE_ALPHA,
    standardize: bool = True,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    shots: Shots = (),
    draws: int | None = None,
    cv: int | None = None,
    by: Columns = (),
    where: Where = (),
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups with ridge regression, in closed form. For labels, its probabilities are calibrated on val.

    Args:
        store: A store, or its path.
        *setups: Features, pairs `A~B` and columns `table:COL`, joined by `+`. With none, each stored feature is one.
        alpha: The penalty on the weights; higher is smoother. Among several values, val chooses.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        shots: Learn from only so many rows of each class or label, or of numbers so many in all. Each is a run.
        draws: How many times those rows are drawn. By default, 10.
        cv: Cross-validate the rows of train and val in so many folds, with groups kept whole.
        by: Also score the test rows by their cells in these columns.
        where: Use only the rows of every split that pass these filters, each written as `COL=VALUE`.
        dataset: Needed when the store holds several.
        models: With no setups, only the features of these models.
        inputs: With no setups, only the features of these inputs.
        seed: Sets held-out rows, weights and shuffles.
        control: Also run on shuffled labels.
        reuse: Take a saved run of the same versions, labels and options, if there is one.

    Returns:
        A saved run for each setup, the best on val first.

    Example:
        ```python
        featurestore.ridge(store, "minilm:claim")[0].settings
        ```
    """
    from featurestore.probes.ridge import Ridge

    return evaluate(store, setups, Ridge(_several(alpha)), Options.among(locals()))


@public
def probe(
    store: Location,
    *setups: str,
    grid: Grid = None,
    halving: bool = False,
    lr: float | Sequence[float] | None = None,
    batch_size: int | Sequence[int] | None = None,
    hidden: int | Sequence[int] | None = None,
    dropout: float | Sequence[float] | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    seeds: int = 1,
    classifier: Any = None,
    device: str | None = None,
    standardize: bool | None = None,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    shots: Shots = (),
    draws: int | None = None,
    cv: int | None = None,
    by: Columns = (),
    where: Where = (),
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups with the paper's MLP, or with a classifier of your own.

    Args:
        store: A store, or its path.
        *setups: Features, pairs `A~B` and columns `table:COL`, joined by `+`. With none, each stored feature is one.
        grid: True for the paper's 180 points, a TOML or JSON file, or values by setting.
        halving: Prune poor settings early. With no `grid`, it searches the paper's.
        lr: The peak learning rate. Like the next three, it replaces the grid's values.
        batch_size: Rows a step.
        hidden: Units for each feature.
        dropout: The share of units dropped.
        epochs: The most epochs to train. By default 20, or enough for 1,000 steps if that is more.
        patience: Stop after this many epochs with no lower val loss. By default 5, or enough for 100 steps.
        seeds: Train the winner this many times, and give the spread.
        classifier: A scikit-learn estimator, a torch module, or "FILE.py:NAME". "attention" trains on token views:
            the first feature's tokens attend to the others', as in MOCHEG's verifier, or a learned query pools one.
        device: "cpu", "mps", "cuda" or "cuda:N". By default it is the best here.
        standardize: Scale each number by train's mean and deviation. By default, all but a scikit-learn estimator do.
        score: What val chooses and ranks by, and what is tested. By default "macro_f1", or "spearman" for numbers.
        target: Predict this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.
        shots: Learn from only so many rows of each class or label, or of numbers so many in all. Each is a run.
        draws: How many times those rows are drawn. By default, 10.
        cv: Cross-validate the rows of train and val in so many folds, with groups kept whole.
        by: Also score the test rows by their cells in these columns.
        where: Use only the rows of every split that pass these filters, each written as `COL=VALUE`.
        dataset: Needed when the store holds several.
        models: With no setups, only the features of these models.
        inputs: With no setups, only the features of these inputs.
        seed: Sets held-out rows, weights and shuffles.
        control: Also run on shuffled labels.
        reuse: Take a saved run of the same versions, labels and options, if there is one.

    Returns:
        A saved run for each setup, the best on val first.

    Example:
        ```python
        featurestore.probe(store, "minilm:claim", lr=[1e-3, 1e-2], epochs=3)[0].settings
        ```
    """
    from featurestore.probes.custom import load_classifier

    named = {"lr": lr, "batch_size": batch_size, "hidden": hidden, "dropout": dropout}
    axes = read_grid(grid or halving) | {name: _several(value) for name, value in named.items() if value is not None}
    if isinstance(classifier, str) and classifier == "attention":
        from featurestore.probes.mlp.attention import AttentionProbe

        attention = AttentionProbe(standardize is not False, axes, halving, epochs, patience, device)
        standardize = False  # it scales its tokens by itself
        return evaluate(store, setups, attention, Options.among(locals()))
    chosen = load_classifier(classifier, axes, halving, epochs, patience, device)
    if not (classifier is None or isinstance(classifier, str)):
        reuse = False  # there is no telling whether an object's code has changed
    if standardize is None:
        standardize = chosen.stops_on_val  # gradient descent from a fixed start needs numbers near 1
    return evaluate(store, setups, chosen, Options.among(locals()))


def _check_class_weight(class_weight: str | None, task: Task) -> None:
    if class_weight and task == "regression":
        raise InputError("The labels are numbers, so there are no classes to weight. Leave out --class-weight.")


def _several(value: Any) -> list[Any]:
    return np.ravel(value).tolist()
