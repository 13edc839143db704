"""The four evaluators. Each takes a store and setups; with none, it takes each stored feature."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from featurestore.evaluation.evaluate import Names, evaluate
from featurestore.evaluation.protocol import Method
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location
from featurestore.probes.classifier import Classifier
from featurestore.probes.grid import Grid, read_grid
from featurestore.scores.catalog import resolve_score
from featurestore.scores.targets import CLASSES
from featurestore.util.arguments import public

LOGISTIC_C = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@public
def knn(
    store: Location,
    *setups: str,
    k: int | Sequence[int] = 7,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    weights: Literal["uniform", "distance"] = "uniform",
    device: str | None = None,
    standardize: bool = False,
    score: str | None = None,
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups by the vote of their exact nearest train rows.

    Args:
        store: A store, or its path.
        *setups: Each is a feature, or several joined by `+`. With none, each stored feature is one.
        k: How many neighbours vote. Among several values, val chooses.
        metric: The distance.
        weights: Equal votes, or votes weighted by 1/distance.
        device: "cpu", "cuda" or "cuda:N". By default a GPU is used for large searches.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested: "macro_f1" (the default) or "accuracy".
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

    method = _method(Knn(_several(k), metric, weights, device), score, standardize, seed, control)
    return evaluate(store, setups, method, dataset, models, inputs, reuse)


@public
def svm(
    store: Location,
    *setups: str,
    c: float | Sequence[float] = 1.0,
    max_iter: int = 1000,
    standardize: bool = False,
    score: str | None = None,
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups with a linear SVM, each class against the rest.

    Args:
        store: A store, or its path.
        *setups: Each is a feature, or several joined by `+`. With none, each stored feature is one.
        c: The cost of an error; lower is smoother. Among several values, val chooses.
        max_iter: The solver's limit.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested: "macro_f1" (the default) or "accuracy".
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

    method = _method(Svm(_several(c), max_iter), score, standardize, seed, control)
    return evaluate(store, setups, method, dataset, models, inputs, reuse)


@public
def logistic(
    store: Location,
    *setups: str,
    c: float | Sequence[float] = LOGISTIC_C,
    max_iter: int = 1000,
    standardize: bool = True,
    score: str | None = None,
    dataset: str | None = None,
    models: Names = (),
    inputs: Names = (),
    seed: int = 0,
    control: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Score setups with multinomial logistic regression.

    Args:
        store: A store, or its path.
        *setups: Each is a feature, or several joined by `+`. With none, each stored feature is one.
        c: The cost of an error; lower is smoother. Among several values, val chooses.
        max_iter: The solver's limit.
        standardize: Scale each number by train's mean and deviation.
        score: What val chooses and ranks by, and what is tested: "macro_f1" (the default) or "accuracy".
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

    method = _method(Logistic(_several(c), max_iter), score, standardize, seed, control)
    return evaluate(store, setups, method, dataset, models, inputs, reuse)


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
    epochs: int = 20,
    patience: int = 5,
    seeds: int = 1,
    classifier: Any = None,
    device: str | None = None,
    standardize: bool | None = None,
    score: str | None = None,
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
        *setups: Each is a feature, or several joined by `+`. With none, each stored feature is one.
        grid: True for the paper's 180 points, a TOML or JSON file, or values by setting.
        halving: Prune poor settings early. With no `grid`, it searches the paper's.
        lr: The peak learning rate. Like the next three, it replaces the grid's values.
        batch_size: Rows a step.
        hidden: Units for each feature.
        dropout: The share of units dropped.
        epochs: The most epochs to train.
        patience: Stop after this many epochs with no lower val loss.
        seeds: Train the winner this many times, and give the spread.
        classifier: A scikit-learn estimator, a torch module, or "FILE.py:NAME".
        device: "cpu", "mps", "cuda" or "cuda:N". By default it is the best here.
        standardize: Scale each number by train's mean and deviation. By default, all but a scikit-learn estimator do.
        score: What val chooses and ranks by, and what is tested: "macro_f1" (the default) or "accuracy".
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
    chosen = load_classifier(classifier, axes, halving, epochs, patience, device)
    if not (classifier is None or isinstance(classifier, str)):
        reuse = False  # there is no telling whether an object's code has changed
    if standardize is None:
        standardize = chosen.stops_on_val  # gradient descent from a fixed start needs numbers near 1
    method = _method(chosen, score, standardize, seed, control, seeds)
    return evaluate(store, setups, method, dataset, models, inputs, reuse)


def _method(
    classifier: Classifier, score: str | None, standardize: bool, seed: int, control: bool, seeds: int = 1
) -> Method:
    return Method(classifier, CLASSES, resolve_score(score, CLASSES), standardize, seed, seeds, control)


def _several(value: Any) -> list[Any]:
    return np.ravel(value).tolist()
