"""A setup as a torch Dataset, for training loops of your own."""

from typing import Any

import numpy as np
import torch

from featurestore.datasets.tasks import Task, as_numbers
from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups import Setup
from featurestore.probes.inputs.transform import Transform
from featurestore.scores.targets import TARGETS
from featurestore.scores.targets.multilabel import indicators
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.arrays.joins import positions_of
from featurestore.util.arrays.strings import as_objects, for_caller
from featurestore.util.names import split_name

UNLABELLED = -100  # what torch's cross-entropy ignores


class SetupDataset(torch.utils.data.Dataset[tuple[torch.Tensor, int | torch.Tensor]]):
    """Pairs of a joined vector and a target: a class number, a row of 0s and 1s, or a number.

    Attributes:
        ids: The rows' ids.
        labels: Their labels, lists of labels, or numbers.
        vectors: Their joined vectors. The blocks of `A~B` and `table:COL` are learnt and scaled on train.
        targets: Their targets. An unlabelled row has -100 as its class number, and otherwise NaN.
        widths: Each block's width.
        classes: The labels by number, the same for every split.
    """

    def __init__(self, setup: Setup, split: str) -> None:
        setup.check_views(setup.has_tokens)
        rows = setup.join(split, labelled=False)
        transform = _fitted_on_train(setup, split)
        self.ids = for_caller(rows.ids)
        self.labels = TARGETS[setup.dataset.task].values(rows.labels)
        self.vectors = rows.tokens() if setup.has_tokens else transform(rows.vectors(), rows.cells)
        self.widths = transform.widths
        self.classes = sorted(setup.dataset.classes)
        self.targets = _targets(setup.dataset.task, rows.labels, self.classes)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[Any, int | torch.Tensor]:
        target = self.targets[index]
        return _tensors(self.vectors[index]), int(target) if target.dtype.kind == "i" else torch.tensor(target)


def _tensors(row: np.ndarray) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """A joined vector; or a matrix of tokens, in a tuple if there are several features."""
    if row.dtype != object:
        return torch.tensor(row)
    matrices = tuple(torch.tensor(tokens.vectors) for tokens in row)
    return matrices if len(matrices) > 1 else matrices[0]


def _fitted_on_train(setup: Setup, split: str) -> Transform:
    layout = setup.layout(split)
    if layout.plain:
        return Transform(layout, layout.feature_widths, None)
    splits = setup.dataset.splits
    train = setup.join(splits[0] if len(splits) == 1 else "train", labelled=False)
    return layout.fit(train.vectors(), train.cells, balance=False)


def _targets(task: Task, labels: np.ndarray, classes: list[str]) -> np.ndarray:
    if task == "classes":
        return np.where(labels == "", UNLABELLED, positions_of(labels, as_objects(classes)))
    if task == "regression":
        return as_numbers(labels).astype(np.float32)
    return np.where((labels == "")[:, None], np.nan, indicators(labels, classes)).astype(np.float32)


@public
def torch_dataset(
    store: Location,
    setup: str,
    split: str = "train",
    dataset: str | None = None,
    *,
    target: str | None = None,
    task: Task | None = None,
) -> SetupDataset:
    """Give the rows that have all of a setup's features as a torch Dataset.

    Args:
        store: A store, or its path.
        setup: Features, pairs `A~B` and columns `table:COL`, joined by `+`.
        split: The split to read.
        dataset: Needed when the store holds several.
        target: Take this column of the table, in place of its labels.
        task: How to read the labels, if not as `add_dataset` found.

    Returns:
        Pairs of a joined vector and a target. For token views, each feature's (tokens, width) matrix takes the
        vector's place, in a tuple if there are several.

    Example:
        ```python
        vector, number = featurestore.torch_dataset(store, "minilm:claim+minilm:evidence")[0]
        ```
    """
    store = open_store(store)
    return SetupDataset(Setup(store, setup, store.dataset(dataset).with_target(target, task)), split_name(split))
