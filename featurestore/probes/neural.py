"""Searching a grid of neural probes, in full or by halving."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from featurestore.devices import choose_device
from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, Predictor, Settings, Task, Weights
from featurestore.probes.grid import Point, points
from featurestore.probes.layers import mlp_probabilities
from featurestore.probes.training import Network, Trainer, Trial, free_memory
from featurestore.probes.wide import WideMlp
from featurestore.progress import progress_bar

HALVING = ((2, 1 / 4),)  # after this many epochs, this share of the points goes on
CPU_WEIGHTS = 2**21  # side by side on a CPU: with Adam's state they should stay in the last cache
BYTES_PER_WEIGHT = 32  # the weight, its gradient, two moments, its best value, and room to drop a probe


class MlpProbe:
    name = "probe"
    stops_on_val = True

    def __init__(
        self, axes: dict[str, list[Any]], halving: bool, epochs: int, patience: int, device: str | None = None
    ) -> None:
        if epochs < 1 or patience < 1:
            raise InputError("--epochs and --patience must be 1 or more.")
        self.points, self.halving, self.epochs, self.patience = points(axes), halving, epochs, patience
        self.options: Settings = {"grid": axes, "halving": halving, "epochs": epochs, "patience": patience}
        self.device = choose_device(device)

    def fit(self, task: Task) -> Fitted:
        return self._search(task, self.points)

    def refit(self, task: Task, settings: Settings) -> Fitted:
        return self._search(task, [Point(**settings)])

    def cohorts(self, task: Task, chosen: Sequence[Point]) -> Iterator[list[Network]]:
        """Probes of one batch size, as many at a time as suit the device."""
        room = CPU_WEIGHTS if self.device.type == "cpu" else free_memory(self.device) // BYTES_PER_WEIGHT
        ordered = sorted(chosen, key=lambda point: (point.batch_size, point.hidden, point.lr))
        for cohort in _cut(ordered, room // sum(task.widths)):
            by_width = itertools.groupby(cohort, key=lambda point: point.hidden)
            yield [WideMlp(list(same), task.widths, task.classes, task.seed, self.device) for _, same in by_width]

    def settings_of(self, point: Point) -> Settings:
        return point._asdict()

    def predictor(self, widths: Sequence[int], classes: int, point: Point, weights: Weights) -> Predictor:
        return partial(mlp_probabilities, weights)

    def _search(self, task: Task, chosen: Sequence[Point]) -> Fitted:
        trainer = Trainer(task, self.epochs, self.patience, self.device)
        trials: dict[Point, Trial] = {}
        going = list(chosen)
        # Survivors start again and take the same path, so that no pruned probe's state is ever held.
        for until, share in HALVING if self.halving else ():
            if until < self.epochs and len(going) > 1:
                trials |= self._train(trainer, task, going, until)
                going = sorted(going, key=lambda point: _rank(trials[point]))[: math.ceil(share * len(going))]
        trials |= self._train(trainer, task, going, self.epochs)
        winner = min((trials[point] for point in going), key=_rank)
        if not winner.best_epoch:
            raise InputError("The probe's val loss was never finite. Add --standardize, or lower --lr.")
        weights = {name: np.asarray(each.cpu()) for name, each in winner.weights.items()}
        candidates = [
            {"settings": self.settings_of(point), **_scores(trials[point], point not in going)} for point in chosen
        ]
        predictor = self.predictor(task.widths, task.classes, winner.point, weights)
        return Fitted(
            predictor, self.settings_of(winner.point), weights, winner.val_macro_f1, candidates, winner.curves
        )

    def _train(self, trainer: Trainer, task: Task, chosen: Sequence[Point], until: int) -> dict[Point, Trial]:
        """Only the best trial keeps its weights."""
        trials: list[Trial] = []
        with progress_bar("Training", len(chosen), "probes") as bar, _tensor_cores():
            for networks in self.cohorts(task, chosen):
                trials += trainer.run(networks, until)
                networks.clear()  # frees their memory before the next cohort takes its own
                for trial in sorted((each for each in trials if each.weights), key=_rank)[1:]:
                    trial.weights = {}
                bar.update(len(trials) - bar.n)
        return {trial.point: trial for trial in trials}


def _rank(trial: Trial) -> tuple[float, float, Point]:
    return -trial.val_macro_f1, trial.val_loss, trial.point


def _scores(trial: Trial, pruned: bool) -> dict[str, Any]:
    return {
        "val_macro_f1": trial.val_macro_f1,
        "val_loss": trial.val_loss,
        "best_epoch": trial.best_epoch,
        "epochs": trial.epochs,
        "pruned": pruned,
    }


def _cut(ordered: Sequence[Point], units: int) -> Iterator[list[Point]]:
    cohort: list[Point] = []
    for point in ordered:
        full = sum(each.hidden for each in cohort) + point.hidden > units
        if cohort and (full or point.batch_size != cohort[0].batch_size):
            yield cohort
            cohort = []
        cohort.append(point)
    yield cohort


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """TF32 products on CUDA, for this block alone."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
