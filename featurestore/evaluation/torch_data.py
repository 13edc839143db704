"""A setup as a torch Dataset, for training loops of your own."""

import numpy as np
import torch

from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups import Setup
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.joins import positions_of
from featurestore.util.names import split_name
from featurestore.util.strings import as_objects, for_caller

UNLABELLED = -100  # what torch's cross-entropy ignores


class SetupDataset(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Pairs of a joined vector and a class number.

    Attributes:
        ids: The rows' ids.
        labels: Their labels.
        vectors: Their joined vectors.
        targets: Their class numbers, with -100 for an unlabelled row.
        widths: Each feature's width.
        classes: The labels by number, the same for every split.
    """

    def __init__(self, setup: Setup, split: str) -> None:
        rows = setup.join(split, labelled=False)
        self.ids = for_caller(rows.ids)
        self.labels = for_caller(rows.labels)
        self.vectors = rows.vectors()
        self.widths = tuple(selection.width for selection in rows.selections)
        self.classes = sorted(setup.dataset.classes)
        self.targets = np.where(rows.labels == "", UNLABELLED, positions_of(rows.labels, as_objects(self.classes)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.tensor(self.vectors[index]), int(self.targets[index])


@public
def torch_dataset(store: Location, setup: str, split: str = "train", dataset: str | None = None) -> SetupDataset:
    """Give the rows that have all of a setup's features as a torch Dataset.

    Args:
        store: A store, or its path.
        setup: A feature, or several joined by `+`.
        split: The split to read.
        dataset: Needed when the store holds several.

    Returns:
        Pairs of a joined vector and a class number.

    Example:
        ```python
        vector, number = featurestore.torch_dataset(store, "minilm:claim+minilm:evidence")[0]
        ```
    """
    store = open_store(store)
    return SetupDataset(Setup(store, setup, store.dataset(dataset)), split_name(split))
