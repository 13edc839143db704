"""Any torch module as a probe, trained by the same loop as the paper's MLP."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from featurestore.errors import InputError
from featurestore.probes.classifier import Predictor, Problem, Settings, Weights
from featurestore.probes.grid import Point
from featurestore.probes.layers import UNITS, in_units
from featurestore.probes.mlp.criteria import CRITERIA
from featurestore.probes.mlp.search import MlpProbe
from featurestore.probes.mlp.training import VAL_ROWS_AT_ONCE, Network
from featurestore.probes.user_code import blamed_on
from featurestore.scores.targets import Target
from featurestore.util.arrays.matrices import blocks

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.SyncBatchNorm)


class ModuleProbe(MlpProbe):
    """A user's torch module as a probe.

    `make` is a module, or is called as make(width, classes), with `widths`, `hidden` or `dropout` if it asks.
    """

    kind = "module"

    def __init__(self, name: str, make: Any, axes: dict[str, list[Any]], *training: Any) -> None:
        self.name = name
        self.make = make
        self.takes = {} if isinstance(make, nn.Module) else inspect.signature(make).parameters
        unused = {"hidden", "dropout"} - self.takes.keys()
        super().__init__({setting: values for setting, values in axes.items() if setting not in unused}, *training)

    def probe_batches(self, problem: Problem, chosen: Sequence[Point]) -> Iterator[list[Network]]:
        for point in chosen:
            with self._seeded(problem.seed):
                module = self._build(problem.widths, problem.classes, point)
                yield [OneModule(self.name, module, point, problem.classes, problem.target.task)]

    def room_to_pause(self, problem: Problem) -> int:
        return 0  # it would lose its place in the global generator

    def settings_of(self, point: Point) -> Settings:
        given = self.options["grid"].keys() | {"lr", "batch_size"}
        return {name: value for name, value in point._asdict().items() if name in given}

    def predictor(
        self, widths: Sequence[int], classes: int, point: Point, weights: Weights, target: Target
    ) -> Predictor:
        with self._seeded(0), blamed_on(self.name):
            network = OneModule(self.name, self._build(widths, classes, point), point, classes, target.task)
            state = {name: torch.from_numpy(each) for name, each in weights.items() if name != UNITS}
            network.module.load_state_dict(state)

        def probabilities(vectors: np.ndarray) -> np.ndarray:
            pieces = (vectors[block] for block in blocks(len(vectors), 1, 4 * VAL_ROWS_AT_ONCE))
            logits = (network.logits(torch.tensor(piece, device=self.device))[0].T for piece in pieces)
            return in_units(weights, np.concatenate([target.activate(each.cpu().numpy()) for each in logits]))

        return probabilities

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed the global generator, which a user's layers draw from, and put it back afterwards."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield

    def _build(self, widths: Sequence[int], classes: int, point: Point) -> nn.Module:
        offered = {name: value for name, value in self.settings_of(point).items() if name in ("hidden", "dropout")}
        offered["widths"] = tuple(widths)
        extras = {name: value for name, value in offered.items() if name in self.takes}
        with blamed_on(self.name):
            if isinstance(self.make, nn.Module):
                module = copy.deepcopy(self.make)
            else:
                module = self.make(*(sum(widths), classes)[: len(self.takes)], **extras)
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.name}(width, classes) must give a torch module, not {type(module).__name__}.")
        return module.to(self.device)


class OneModule:
    """One module as a `Network`."""

    def __init__(self, name: str, module: nn.Module, point: Point, classes: int, task: str) -> None:
        self.criterion = CRITERIA[task]
        self.name = name
        self.module = module
        self.points = [point]
        self.classes = classes
        self.has_batch_norm = any(isinstance(layer, BATCH_NORMS) for layer in module.modules())
        with blamed_on(name):
            self.optimizer = torch.optim.Adam(module.parameters())

    def step(self, vectors: Tensor, targets: Tensor, pace: float) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = self.points[0].lr * pace
        self.optimizer.zero_grad()
        # Batch norm can't train on a last batch of one row.
        self.module.train(len(vectors) > 1 or not self.has_batch_norm)
        with blamed_on(self.name), torch.enable_grad():
            loss = self.criterion.total(self._forward(vectors), targets) / self.criterion.mass(targets)
            loss.backward()
        self.optimizer.step()
        return loss.detach()

    def logits(self, vectors: Tensor) -> Tensor:
        self.module.eval()
        with blamed_on(self.name), torch.no_grad():
            return self._forward(vectors)

    def weights_of(self, index: int) -> dict[str, Tensor]:
        return {name: each.clone() for name, each in self.module.state_dict().items()}

    def keep(self, chosen: Sequence[int]) -> None:
        self.points = [self.points[index] for index in chosen]

    def _forward(self, vectors: Tensor) -> Tensor:
        logits = self.module(vectors)
        if isinstance(logits, Tensor) and self.classes == 1 and logits.shape == (len(vectors),):
            logits = logits.unsqueeze(1)
        if not isinstance(logits, Tensor) or logits.shape != (len(vectors), self.classes):
            raise InputError(f"{self.name} must give a tensor of one row of {self.classes} logits for each vector.")
        return logits.T.unsqueeze(0)
