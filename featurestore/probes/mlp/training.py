"""The one training loop: the task's loss, Adam, warm-up and cosine decay, early stopping on val loss."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.grid import Point
from featurestore.probes.layers import UNITS, in_units
from featurestore.probes.mlp.criteria import CRITERIA
from featurestore.probes.solvers.losses import balanced_weights
from featurestore.scores.answers import Answers
from featurestore.scores.score import Score
from featurestore.util.arrays.matrices import blocks, scattered
from featurestore.util.runtimes.devices import free_memory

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
    score: Score
    curves: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int = 0  # counted from 1; stays 0 if the val loss was never finite
    val_loss: float = math.inf
    val_score: float = 0.0
    weights: dict[str, Tensor] = field(default_factory=dict)  # of the best epoch
    done: bool = False  # stays False if halving prunes it

    @property
    def epochs(self) -> int:
        return len(self.curves.get("val_loss", ()))

    def record(self, train_loss: float, val_loss: float, val_score: float) -> bool:
        """Add an epoch, and tell whether it is the best so far."""
        values = {"train_loss": train_loss, "val_loss": val_loss, f"val_{self.score.name}": val_score}
        for name, value in values.items():
            self.curves.setdefault(name, []).append(value)
        if val_loss < self.val_loss:
            self.best_epoch = self.epochs
            self.val_loss = val_loss
            self.val_score = val_score
        return self.best_epoch == self.epochs


def pace(step: int, steps: int) -> float:
    """The share of the learning rate at a step, counted from 0."""
    warm_up = math.ceil(WARM_UP * steps)
    if step < warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2


def units_of(problem: Problem) -> dict[str, np.ndarray]:
    """For regression, the weights that hold train's mean and deviation: a network learns standardized numbers."""
    truth = problem.train.labels
    return {UNITS: np.array([truth.mean(), truth.std()])} if problem.target.task == "regression" else {}


class _Rows:
    """Labelled rows. Vectors too large for the device stay in memory or in their file, and go over block by block."""

    def __init__(self, rows: LabelledVectors, problem: Problem, device: torch.device) -> None:
        self.device = device
        self.labels = rows.labels
        self.classes = problem.classes
        self.vectors = rows.vectors
        in_file = isinstance(rows.vectors, np.memmap)
        fits = not in_file if device.type == "cpu" else rows.vectors.nbytes < free_memory(device) // 3
        self.on_device = torch.from_numpy(rows.vectors).to(device) if fits and rows.vectors.dtype != object else None
        self.targets = None  # classes need no matrix
        if problem.target.task == "classes":
            known = np.minimum(rows.labels, self.classes - 1)
            self.codes = torch.from_numpy(known).to(device)
            weights = np.where(rows.labels < self.classes, balanced_weights(problem.train.labels)[known], 0)
            self.weights = torch.from_numpy(weights.astype(np.float32)).to(device)
        else:
            targets = problem.target.as_matrix(rows.labels, self.classes)
            if units := units_of(problem):
                mean, deviation = units[UNITS]
                targets = ((targets - mean) / deviation).astype(np.float32)
            self.targets = torch.from_numpy(targets).to(device)

    def batches(self, order: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Vectors, and their targets as a `Criterion` takes them."""
        return zip(self._vectors(order, size), self._targets(order.to(self.device), size), strict=True)

    def _targets(self, rows: Tensor, size: int) -> Iterator[Tensor]:
        if self.targets is not None:
            yield from (batch.T.float() for batch in self.targets[rows].split(size))
            return
        classes = torch.arange(self.classes, device=self.device).unsqueeze(1)
        for codes, weights in zip(self.codes[rows].split(size), self.weights[rows].split(size), strict=True):
            yield (classes == codes) * weights

    def _vectors(self, order: Tensor, size: int) -> Iterator[Tensor]:
        if self.on_device is not None:
            yield from (self.on_device.index_select(0, rows) for rows in order.to(self.device).split(size))
            return
        if self.vectors.dtype == object:  # rows of tokens, which their network pads and moves by itself
            yield from (self.vectors[rows.numpy()] for rows in order.split(size))
            return
        for batches in blocks(math.ceil(len(order) / size), size * self.vectors.shape[1]):
            rows = order[batches.start * size : batches.stop * size].numpy()
            yield from torch.from_numpy(scattered(self.vectors, rows)).to(self.device).split(size)


class Trainer:
    """A problem on its device, and the rules of training."""

    def __init__(self, problem: Problem, epochs: int, patience: int, device: torch.device) -> None:
        self.train = _Rows(problem.train, problem, device)
        self.val = _Rows(problem.val, problem, device)
        self.criterion = CRITERIA[problem.target.task]
        self.units = units_of(problem)
        self.problem = problem
        self.epochs = epochs
        self.patience = patience

    def train_epoch(self, networks: Sequence[Network], order: Tensor, epoch: int) -> list[list[float]]:
        """Each probe's mean loss."""
        batch_size = networks[0].points[0].batch_size
        steps = math.ceil(len(order) / batch_size)
        totals = [torch.zeros(len(network.points), device=self.train.device) for network in networks]
        for step, (vectors, targets) in enumerate(self.train.batches(order, batch_size), start=epoch * steps):
            for network, total in zip(networks, totals, strict=True):
                total += network.step(vectors, targets, pace(step, steps * self.epochs))
        return [(total / steps).tolist() for total in totals]

    def is_done(self, trial: Trial) -> bool:
        diverged = not math.isfinite(trial.curves["val_loss"][-1])
        return diverged or trial.epochs == self.epochs or trial.epochs - trial.best_epoch >= self.patience

    def validate(self, network: Network) -> tuple[list[float], list[float]]:
        """Each probe's val loss and val score."""
        problem = self.problem
        # Logits are many times as much to fetch from the device as the winning classes.
        only_winners = problem.target.task == "classes" and not problem.score.needs_probabilities
        totals = []
        masses = []
        outputs = []
        for vectors, targets in self.val.batches(torch.arange(len(self.val.labels)), VAL_ROWS_AT_ONCE):
            logits = network.logits(vectors)
            totals.append(self.criterion.total(logits, targets))
            masses.append(self.criterion.mass(targets))
            outputs.append(logits.max(dim=1).indices if only_winners else logits.mT)
        losses = (torch.stack(totals).sum(dim=0) / sum(masses)).tolist()
        scores = []
        for loss, given in zip(losses, torch.cat(outputs, dim=1).cpu().numpy(), strict=True):
            if only_winners:
                scores.append(problem.score(Answers(self.val.labels, given)))
            elif math.isfinite(loss):
                scores.append(problem.score(problem.val_answers(in_units(self.units, problem.target.activate(given)))))
            else:
                scores.append(math.nan)
        return losses, scores


class ProbeBatch:
    """Networks of one batch size that train on the same batches. It can pause, and drops the probes that are done."""

    def __init__(self, trainer: Trainer, networks: list[Network]) -> None:
        self.trainer = trainer
        self.networks = networks
        self.epoch = 0
        self.trials = {point: Trial(point, trainer.problem.score) for point in self.points}
        self.random = torch.Generator().manual_seed(trainer.problem.seed)

    @property
    def points(self) -> list[Point]:
        return [point for network in self.networks for point in network.points]

    def advance(self, until: int) -> None:
        while self.networks and self.epoch < until:
            order = torch.randperm(len(self.trainer.train.labels), generator=self.random)
            losses = self.trainer.train_epoch(self.networks, order, self.epoch)
            for network, train_losses in zip(self.networks, losses, strict=True):
                self._review(network, train_losses)
            self.keep([point for point in self.points if not self.trials[point].done])
            self.epoch += 1

    def keep(self, wanted: Container[Point]) -> None:
        self.networks[:] = [each for each in self.networks if any(point in wanted for point in each.points)]
        for network in self.networks:
            kept = [index for index, point in enumerate(network.points) if point in wanted]
            if len(kept) < len(network.points):
                network.keep(kept)

    def _review(self, network: Network, train_losses: list[float]) -> None:
        for index, scores in enumerate(zip(train_losses, *self.trainer.validate(network), strict=True)):
            trial = self.trials[network.points[index]]
            if trial.record(*scores):
                trial.weights = network.weights_of(index)
            trial.done = self.trainer.is_done(trial)
