"""A setup as a torch Dataset, for training loops of your own."""

import numpy as np
import torch

from featurestore.evaluation.runs.run import Location
from featurestore.evaluation.setups import Setup
from featurestore.store import open as open_store
from featurestore.util.joins import positions_of
from featurestore.util.names import split_name
from featurestore.util.strings import as_objects, for_caller

UNLABELLED = -100  # what torch's cross-entropy ignores


class SetupDataset(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Items are (joined vector, class number). `classes` is the same for every split of a dataset."""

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


def torch_dataset(store: Location, setup: str, split: str = "train", dataset: str | None = None) -> SetupDataset:
    """The rows of a split that have all of a setup's features, joined by id."""
    store = open_store(store)
    return SetupDataset(Setup(store, setup, store.dataset(dataset)), split_name(split))
