"""The four evaluators. Each takes a store and setups; with none, it takes each stored feature."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from featurestore.errors import InputError
from featurestore.evaluation.evaluate import Names, evaluate
from featurestore.evaluation.protocol import Method
from featurestore.evaluation.runs.ranking import Evaluation
from featurestore.evaluation.runs.run import Location
from featurestore.probes.classifier import Classifier
from featurestore.probes.grid import Grid, read_grid

LOGISTIC_C = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


class Shared(TypedDict, total=False):
    dataset: str | None
    models: Names  # with no setups: only the features of these models
    inputs: Names
    seed: int
    control: bool  # also run on shuffled labels
    reuse: bool  # take a saved run of the same versions, labels and options, if there is one


def knn(
    store: Location,
    *setups: str,
    k: int | Sequence[int] = 7,
    metric: str = "euclidean",
    weights: str = "uniform",
    standardize: bool = False,
    device: str | None = None,
    **shared: Unpack[Shared],
) -> Evaluation:
    """Exact nearest neighbours. Among several values of `k`, val chooses."""
    from featurestore.probes.knn import Knn

    return _evaluate(store, setups, Knn(_several(k), metric, weights, device), standardize, 1, shared)


def svm(
    store: Location,
    *setups: str,
    c: float | Sequence[float] = 1.0,
    max_iter: int = 1000,
    standardize: bool = False,
    **shared: Unpack[Shared],
) -> Evaluation:
    """A linear SVM, each class against the rest."""
    from featurestore.probes.linear import Svm

    return _evaluate(store, setups, Svm(_several(c), max_iter), standardize, 1, shared)


def logistic(
    store: Location,
    *setups: str,
    c: float | Sequence[float] = LOGISTIC_C,
    max_iter: int = 1000,
    standardize: bool = True,
    **shared: Unpack[Shared],
) -> Evaluation:
    """Multinomial logistic regression on standardized vectors, with C chosen on val."""
    from featurestore.probes.linear import Logistic

    return _evaluate(store, setups, Logistic(_several(c), max_iter), standardize, 1, shared)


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
    standardize: bool | None = None,
    classifier: Any = None,
    device: str | None = None,
    **shared: Unpack[Shared],
) -> Evaluation:
    """The paper's MLP, or your own `classifier`: a scikit-learn estimator, a torch module or "FILE.py:NAME".

    `grid` is True for the paper's 180 points, a file, or values by setting. A setting that is named replaces the
    grid's values for it. `halving` alone searches the paper's grid. Vectors are standardized by default, but not
    for a scikit-learn estimator.
    """
    from featurestore.probes.custom import load_classifier

    named = {"lr": lr, "batch_size": batch_size, "hidden": hidden, "dropout": dropout}
    axes = read_grid(grid or halving) | {name: _several(value) for name, value in named.items() if value is not None}
    chosen = load_classifier(classifier, axes, halving, epochs, patience, device)
    if shared.get("reuse") and not (classifier is None or isinstance(classifier, str)):
        shared["reuse"] = False  # there is no telling whether an object's code has changed
    if standardize is None:
        standardize = chosen.stops_on_val  # gradient descent from a fixed start needs numbers near 1
    return _evaluate(store, setups, chosen, standardize, seeds, shared)


def _evaluate(
    store: Location, setups: Sequence[str], classifier: Classifier, standardize: bool, seeds: int, shared: Shared
) -> Evaluation:
    for name in shared.keys() - Shared.__annotations__.keys():
        raise InputError(f"{classifier.name} has no option {name!r}.")
    method = Method(classifier, standardize, shared.pop("seed", 0), seeds, shared.pop("control", False))
    return evaluate(store, setups, method, **shared)  # type: ignore[misc]


def _several(value: Any) -> list[Any]:
    return np.ravel(value).tolist()
