"""The one training loop: weighted cross-entropy, Adam, warm-up and cosine decay, early stopping on val loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from featurestore.probes.classifier import Part, Task
from featurestore.probes.grid import Point
from featurestore.probes.metrics import macro_f1

WARM_UP = 0.05
VAL_ROWS_AT_ONCE = 1024


class Network(Protocol):
    """Probes that train side by side."""

    points: list[Point]

    def step(self, vectors: Tensor, targets: Tensor, pace: float) -> Tensor: ...
    def logits(self, vectors: Tensor) -> Tensor: ...  # (probe, class, row)
    def weights_of(self, index: int) -> dict[str, Tensor]: ...
    def keep(self, chosen: Sequence[int]) -> None: ...


@dataclass
class Trial:
    """How one probe's training went."""

    point: Point
    curves: dict[str, list[float]] = field(
        default_factory=lambda: {"train_loss": [], "val_loss": [], "val_macro_f1": []}
    )
    best_epoch: int = 0  # counted from 1; stays 0 if the val loss was never finite
    val_loss: float = math.inf
    val_macro_f1: float = 0.0
    weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def epochs(self) -> int:
        return len(self.curves["val_loss"])

    def record(self, train_loss: float, val_loss: float, val_macro_f1: float) -> bool:
        """Add an epoch, and tell whether it is the best so far."""
        for curve, value in zip(self.curves.values(), (train_loss, val_loss, val_macro_f1), strict=True):
            curve.append(value)
        if val_loss < self.val_loss:
            self.best_epoch, self.val_loss, self.val_macro_f1 = self.epochs, val_loss, val_macro_f1
        return self.best_epoch == self.epochs


def pace(step: int, steps: int) -> float:
    """The share of the learning rate at a step, counted from 0."""
    warm_up = math.ceil(WARM_UP * steps)
    if step < warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()


class _Rows:
    """Labelled rows. Vectors too large for the device stay where they are, and go over batch by batch."""

    def __init__(self, part: Part, class_weights: np.ndarray, device: torch.device) -> None:
        self.device, self.labels, self.classes = device, part.labels, len(class_weights)
        self.vectors = torch.from_numpy(part.vectors)
        if device.type != "cpu" and part.vectors.nbytes < free_memory(device) // 3:
            self.vectors = self.vectors.to(device)
        known = np.minimum(part.labels, self.classes - 1)
        self.codes = torch.from_numpy(known).to(device)
        weights = np.where(part.labels < self.classes, class_weights[known], 0)
        self.weights = torch.from_numpy(weights.astype(np.float32)).to(device)

    def batches(self, order: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Vectors, and a (class, row) matrix with each row's weight at its class."""
        beside_vectors, order = order.to(self.vectors.device), order.to(self.device)
        classes = torch.arange(self.classes, device=self.device).unsqueeze(1)
        codes, weights = self.codes[order].split(size), self.weights[order].split(size)
        for rows, code, weight in zip(beside_vectors.split(size), codes, weights, strict=True):
            yield self.vectors.index_select(0, rows).to(self.device), (classes == code) * weight


class Trainer:
    def __init__(self, task: Task, epochs: int, patience: int, device: torch.device) -> None:
        counts = np.bincount(task.train.labels, minlength=task.classes)
        class_weights = counts.sum() / (task.classes * counts)
        self.train, self.val = _Rows(task.train, class_weights, device), _Rows(task.val, class_weights, device)
        self.seed, self.epochs, self.patience = task.seed, epochs, patience

    def run(self, networks: Sequence[Network], until: int) -> list[Trial]:
        """Train networks of one batch size on the same batches, up to an epoch of the schedule."""
        trials = {point: Trial(point) for network in networks for point in network.points}
        batch_size = networks[0].points[0].batch_size
        random = torch.Generator().manual_seed(self.seed)
        for epoch in range(until):
            order = torch.randperm(len(self.train.labels), generator=random)
            losses = self._epoch(networks, order, batch_size, epoch)
            networks = [each for each, loss in zip(networks, losses, strict=True) if self._review(each, loss, trials)]
            if not networks:
                break
        return list(trials.values())

    def _epoch(self, networks: Sequence[Network], order: Tensor, batch_size: int, epoch: int) -> list[list[float]]:
        steps = math.ceil(len(order) / batch_size)
        totals = [torch.zeros(len(network.points), device=self.train.device) for network in networks]
        for step, (vectors, targets) in enumerate(self.train.batches(order, batch_size), start=epoch * steps):
            targets /= targets.sum()
            for network, total in zip(networks, totals, strict=True):
                total += network.step(vectors, targets, pace(step, steps * self.epochs))
        return [(total / steps).tolist() for total in totals]

    def _review(self, network: Network, train_losses: list[float], trials: dict[Point, Trial]) -> bool:
        """Score an epoch on val, drop the probes that are done, and tell whether any are left."""
        going = []
        for index, scores in enumerate(zip(train_losses, *self._validate(network), strict=True)):
            trial = trials[network.points[index]]
            if trial.record(*scores):
                trial.weights = network.weights_of(index)
            if trial.epochs - trial.best_epoch < self.patience and math.isfinite(scores[1]):
                going.append(index)
        if 0 < len(going) < len(network.points):
            network.keep(going)
        return bool(going)

    def _validate(self, network: Network) -> tuple[list[float], list[float]]:
        losses, predicted = [], []
        for vectors, targets in self.val.batches(torch.arange(len(self.val.labels)), VAL_ROWS_AT_ONCE):
            logits = network.logits(vectors)
            losses.append(-(logits.log_softmax(dim=1) * targets).sum(dim=(1, 2)))
            predicted.append(logits.max(dim=1).indices)
        scores = [macro_f1(self.val.labels, each) for each in torch.cat(predicted, dim=1).cpu().numpy()]
        return (torch.stack(losses).sum(dim=0) / self.val.weights.sum()).tolist(), scores
