"""Searching a grid of neural probes, in full or by halving."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.classifier import Fitted, Predictor, Problem, Settings, Weights
from featurestore.probes.grid import Point, points
from featurestore.probes.layers import mlp_probabilities
from featurestore.probes.mlp.training import Network, ProbeBatch, Trainer, Trial, units_of
from featurestore.probes.mlp.wide import WideMlp
from featurestore.scores.targets import Target
from featurestore.util.progress import progress_bar
from featurestore.util.runtimes.devices import choose_device, float32_products, free_memory

EPOCHS = 20  # the paper's, as is the patience
PATIENCE = 5
LEAST_STEPS = 1000  # at the default learning rate
PATIENT_STEPS = 100
STILL_RISING = 0.05  # of the val score
HALVING = (0.1, 0.2, 0.4)  # at these shares of the epochs, the worse half of the points is pruned
CPU_WEIGHTS = 2**22  # side by side on a CPU: enough to share a step's overhead, and more would only take memory
BYTES_PER_WEIGHT = 48  # up to 28 in training (with gradient, moments and copies), and 16 in a paused batch


class MlpProbe:
    """The paper's MLP, with its settings chosen on val."""

    name = "probe"
    kind = "probe"
    stops_on_val = True

    def __init__(
        self,
        axes: dict[str, list[Any]],
        halving: bool,
        epochs: int | None,
        patience: int | None,
        device: str | None = None,
    ) -> None:
        if any(given is not None and given < 1 for given in (epochs, patience)):
            raise InputError("--epochs and --patience must be 1 or more.")
        self.points = points(axes)
        self.halving = halving
        self.steps_share = min(1, Point().lr / max(point.lr for point in self.points))  # a higher rate needs fewer
        if epochs is None and self.steps_share * LEAST_STEPS <= EPOCHS:
            epochs = EPOCHS
        self.epochs = epochs
        self.patience = patience or (PATIENCE if epochs else None)
        self.options: Settings = {"grid": axes, "halving": halving, "epochs": epochs, "patience": self.patience}
        self.device = choose_device(device)

    def fit(self, problem: Problem) -> Fitted:
        return self._search(problem, self.points)

    def refit(self, problem: Problem, settings: Settings) -> Fitted:
        return self._search(problem, [Point(**settings)])

    def probe_batches(self, problem: Problem, chosen: Sequence[Point]) -> Iterator[list[Network]]:
        """Probes of one batch size, as many at a time as suit the device."""
        room = CPU_WEIGHTS if self.device.type == "cpu" else free_memory(self.device) // BYTES_PER_WEIGHT
        ordered = sorted(chosen, key=lambda point: (point.batch_size, point.hidden, point.lr))
        for batch in _batched(ordered, room // sum(problem.widths)):
            by_width = itertools.groupby(batch, key=lambda point: point.hidden)
            shared = (problem.widths, problem.classes, problem.seed, self.device, problem.target.task)
            yield [WideMlp(list(same), *shared) for _, same in by_width]

    def settings_of(self, point: Point) -> Settings:
        return point._asdict()

    def predictor(
        self, widths: Sequence[int], classes: int, point: Point, weights: Weights, target: Target
    ) -> Predictor:
        return partial(mlp_probabilities, weights, target=target)

    def room_to_pause(self, problem: Problem) -> int:
        """How many hidden units may stay in memory between two rounds of halving."""
        return free_memory(self.device) // BYTES_PER_WEIGHT // sum(problem.widths)

    def _search(self, problem: Problem, chosen: Sequence[Point]) -> Fitted:
        with float32_products(tf32=True):
            trials = self._train(problem, chosen)
        winner = min((trial for trial in trials.values() if trial.done), key=_rank)
        if not winner.best_epoch:
            raise InputError("The probe's val loss was never finite. Lower --lr, or leave out --no-standardize.")
        weights = {name: np.asarray(each.cpu()) for name, each in winner.weights.items()}
        weights |= units_of(problem)
        candidates = [{"settings": self.settings_of(point), **_scores(trials[point])} for point in chosen]
        predictor = self.predictor(problem.widths, problem.classes, winner.point, weights, problem.target)
        return Fitted(
            predictor,
            self.settings_of(winner.point),
            weights,
            winner.val_score,
            candidates,
            winner.curves,
            () if self.epochs else _undertrained(winner),
            val_probabilities=predictor(problem.val.vectors),
        )

    def _schedule(self, rows: int) -> tuple[int, int]:
        """Epochs and patience. Unless they are given, few rows get more of both, since learning takes steps."""
        steps = math.ceil(rows / min(point.batch_size for point in self.points))
        epochs = self.epochs or max(EPOCHS, math.ceil(self.steps_share * LEAST_STEPS / steps))
        return epochs, self.patience or max(PATIENCE, math.ceil(self.steps_share * PATIENT_STEPS / steps))

    def _train(self, problem: Problem, chosen: Sequence[Point]) -> dict[Point, Trial]:
        """Train the points in rounds. Probes that have no room to pause start again, and take the same path."""
        epochs, patience = self._schedule(len(problem.train.labels))
        trainer = Trainer(problem, epochs, patience, self.device)
        room = self.room_to_pause(problem)
        trials = dict[Point, Trial]()
        going = list(chosen)
        paused = list[ProbeBatch]()
        for until in sorted({math.ceil(share * epochs) for share in HALVING if self.halving} | {epochs}):
            resumed = {point for batch in paused for point in batch.points}
            fresh = [point for point in going if point not in resumed and not (point in trials and trials[point].done)]
            started = (ProbeBatch(trainer, networks) for networks in self.probe_batches(problem, fresh))
            with progress_bar(f"Training to epoch {until}", len(resumed) + len(fresh), "probes") as bar:
                for batch in itertools.chain(list(paused), started):
                    count = len(batch.points)
                    batch.advance(until)
                    trials |= batch.trials
                    if batch not in paused:
                        paused.append(batch)
                        if sum(point.hidden for each in paused for point in each.points) > room:
                            batch.keep(())
                    _free_weights(trials.values(), paused)
                    bar.update(count)
            going = sorted(going, key=lambda point: _rank(trials[point]))[: math.ceil(len(going) / 2)]
            for batch in paused:
                batch.keep(going)
        return trials


def _undertrained(trial: Trial) -> tuple[str, ...]:
    """A warning, if the last epoch was the best and the second half of training still raised the val score."""
    halfway = trial.curves[f"val_{trial.score.name}"][trial.epochs // 2]
    gain = trial.score.merit(trial.val_score) - trial.score.merit(halfway)
    if trial.best_epoch < trial.epochs or gain <= STILL_RISING * abs(trial.val_score):
        return ()
    return (f"The probe was still improving at its last epoch, {trial.epochs}. Raise --epochs or --lr.",)


def _free_weights(trials: Collection[Trial], paused: Sequence[ProbeBatch]) -> None:
    """Free the weights of all but the best finished probe and those that still train."""
    needed = {point for batch in paused for point in batch.points}
    best = min((trial for trial in trials if trial.done), key=_rank, default=None)
    for trial in trials:
        if trial is not best and trial.point not in needed:
            trial.weights = {}


def _rank(trial: Trial) -> tuple[float, float, Point]:
    return -trial.score.merit(trial.val_score), trial.val_loss, trial.point


def _scores(trial: Trial) -> dict[str, Any]:
    return {
        f"val_{trial.score.name}": trial.val_score,
        "val_loss": trial.val_loss,
        "best_epoch": trial.best_epoch,
        "epochs": trial.epochs,
        "pruned": not trial.done,
    }


def _batched(ordered: Sequence[Point], units: int) -> Iterator[list[Point]]:
    """Runs of points with one batch size, and at most so many hidden units."""
    batch: list[Point] = []
    for point in ordered:
        full = sum(each.hidden for each in batch) + point.hidden > units
        if batch and (full or point.batch_size != batch[0].batch_size):
            yield batch
            batch = []
        batch.append(point)
    if batch:
        yield batch
