"""A setup as a torch Dataset, for training loops of your own."""

import numpy as np
import torch

from featurestore.datasets.names import split_name
from featurestore.probes.metrics import strings
from featurestore.probes.runs import Location
from featurestore.probes.setups import Setup
from featurestore.store import open as open_store
from featurestore.store.joins import locate
from featurestore.store.strings import for_caller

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
        self.targets = np.where(rows.labels == "", UNLABELLED, locate(rows.labels, strings(self.classes)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.tensor(self.vectors[index]), int(self.targets[index])


def torch_dataset(store: Location, setup: str, split: str = "train", dataset: str | None = None) -> SetupDataset:
    """The rows of a split that have all of a setup's features, joined by id."""
    store = open_store(store)
    return SetupDataset(Setup(store, setup, store.dataset(dataset)), split_name(split))
