"""One job, timed end to end in fstore and in each peer at its best settings."""

import gc
import itertools
import math
import sys
import tempfile
import time
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import featurestore
from benchmarks.peers import Peer, Row, peers_of
from featurestore.datasets import ImageRef
from featurestore.engine.torch.checking import checked_runner
from featurestore.models.settings import ModelSettings
from featurestore.util.runtimes.devices import choose_device, without_cudnn_attention

TUNING_SECONDS = 1.0  # for each setting
LONG = 90  # seconds: past this, only the peer that tuning found faster runs the whole job


@dataclass
class Race:
    """fstore's side of a job. The peers get the same rows, input by input."""

    title: str
    model: str
    table: Path
    inputs: list[str] = field(default_factory=list)
    options: dict = field(default_factory=dict)
    distinct: bool = False  # remove repeated rows for the peers, as fstore does for itself

    def run(self) -> "Race":
        note(f"{self.title}: fstore")
        with tempfile.TemporaryDirectory() as folder:
            store = featurestore.open(folder)
            dataset = store.add_dataset("bench", self.table).dataset
            result = featurestore.materialize(store, self.model, inputs=self.inputs, **self.options)
            check = result.provenance.get("check", {})
            if check.get("failed"):
                raise RuntimeError(f"{self.title} fell back from {', '.join(check['failed'])}")
            self.load_seconds = result.load_seconds + check.get("compile_seconds", 0)
            self.seconds = result.seconds - self.load_seconds
            self.settings = ModelSettings.from_json(store.model_settings("bench", result.model))
            names = dict.fromkeys(feature.feature.partition(":")[2] for feature in result.features)
            self.rows = {name: self._rows(dataset, name) for name in names}
        self.count = sum(map(len, self.rows.values()))
        self.device = choose_device(self.options.get("device"))
        release_memory()
        return self

    def _rows(self, dataset, name: str) -> list[Row]:
        shown = [
            row
            for split in dataset.splits
            for row in dataset.shown(name, split, dataset.contents(name, split).positions)
        ]
        return [
            Row(
                tuple(cell.location for cell in row if isinstance(cell, ImageRef)),
                "\n".join(cell for cell in row if isinstance(cell, str)),
            )
            for row in (dict.fromkeys(shown) if self.distinct else shown)
        ]

    def peers(self, kinds=None) -> dict[str, "Timing"]:
        """Each peer is tuned on a sample of each input. Peers are loaded one at a time, to fit the device."""
        tuned = {kind: self._with(kind, self._tune) for kind in kinds or peers_of(self.settings, self.device)}
        estimates = {kind: sum(seconds for seconds, _ in plan.values()) for kind, plan in tuned.items()}
        timings = {}
        for kind, plan in tuned.items():
            whole = estimates[kind] < LONG or estimates[kind] == min(estimates.values())
            seconds = self._with(kind, lambda peer, plan=plan: self._time(peer, plan)) if whole else estimates[kind]
            timings[kind.name] = Timing(seconds, whole)
        return timings

    def one_at_a_time(self) -> float:
        """Seconds for the whole job at batch size 1, from a sample."""
        loop = peers_of(self.settings, self.device)[0]
        return self._with(loop, lambda peer: sum(_estimate(peer, rows, 1) for rows in self.rows.values()))

    def _with(self, kind, task):
        # cuDNN's attention would plan anew for each shape of batch.
        with without_cudnn_attention(), closing(kind(self.settings, self.device)) as peer:
            result = task(peer)
        del peer
        release_memory()
        return result

    def _tune(self, peer: Peer) -> dict[str, tuple[float, tuple[str, int]]]:
        plan = {}
        for name, rows in self.rows.items():
            first, *others = peer.attentions()
            size, seconds = _best_batch_size(peer, rows, first)
            trials = {(first, size): seconds}
            for attention in others:
                peer.attend_by(attention)
                trials[attention, size] = _estimate(peer, rows, size)
            best = min(trials, key=trials.get)
            plan[name] = trials[best], best
            note(f"{self.title}: {peer.name} on {name}: {best[0]}, batches of {best[1]}, about {trials[best]:.0f} s")
        return plan

    def _time(self, peer: Peer, plan) -> float:
        with tempfile.TemporaryFile() as file:
            for rows in self.rows.values():
                peer.embed(rows[:1], 1)  # pages its weights in
            started = time.perf_counter()
            for name, rows in self.rows.items():
                attention, size = plan[name][1]
                peer.attend_by(attention)
                for alike in _by_image_count(rows):
                    np.save(file, peer.embed(alike, size))
            return time.perf_counter() - started


@dataclass
class Timing:
    seconds: float
    whole: bool  # whether it ran the whole job, or was estimated from tuning

    def __str__(self) -> str:
        return f"{self.seconds:.1f}" if self.whole else f"({self.seconds:.0f})"


def fastest(timings: dict[str, Timing]) -> float:
    return min(timing.seconds for timing in timings.values() if timing.whole)


def _best_batch_size(peer: Peer, rows: list[Row], attention: str) -> tuple[int, float]:
    """Double the batch for as long as that helps, and once more."""
    peer.attend_by(attention)
    peer.embed(rows[:1], 1)
    if peer.batches_itself:
        return len(rows), _estimate(peer, rows, len(rows))
    first = 8 if peer.device.type == "cuda" else 1 if rows[0].images else 4
    trials = {}
    for size in (first << power for power in itertools.count()):
        try:
            trials[size] = _estimate(peer, rows, size)
        except torch.OutOfMemoryError:
            break
        if size >= len(rows) or size >= 4 * min(trials, key=trials.get):
            break
    return min(trials.items(), key=lambda trial: trial[1])


def _estimate(peer: Peer, rows: list[Row], size: int) -> float:
    """Seconds for all the rows, from batches spread evenly over their sorted lengths."""
    seconds = 0.0
    for alike in _by_image_count(rows):
        lengths = peer.lengths(alike)
        order = np.argsort(-lengths, kind="stable")
        batches = np.split(order, range(size, len(order), size))
        # An image costs about as much as a long text, and a template as a short one.
        costs = (lengths + 1) / (lengths + 1).mean() + 4 * len(alike[0].images)
        chosen = batches[len(batches) // 2]
        took = _seconds(peer, [alike[index] for index in chosen], size)
        if took < TUNING_SECONDS or not alike[0].images:  # else that batch is sample enough, as images cost alike
            count = max(2, int(TUNING_SECONDS / took))
            spread = np.unique(((np.arange(count) + 0.5) * len(batches) / count).astype(int))
            chosen = np.concatenate([batches[index] for index in spread])
            took = _seconds(peer, [alike[index] for index in chosen], size)
        seconds += took * costs.sum() / costs[chosen].sum()
    return seconds


def _seconds(peer: Peer, rows: list[Row], size: int) -> float:
    started = time.perf_counter()
    peer.embed(rows, size)
    return time.perf_counter() - started


def _by_image_count(rows: list[Row]) -> list[list[Row]]:
    return [[row for row in rows if len(row.images) == count] for count in {len(row.images) for row in rows}]


def compiling(wanted: bool) -> AbstractContextManager:
    """Within it, a job on a card compiles its layers at once, as a long one soon does; or else never."""
    if wanted:
        return patch.object(checked_runner.CheckedRunner, "compile_next", True)
    return patch.object(checked_runner, "COMPILE_SECONDS", math.inf)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
