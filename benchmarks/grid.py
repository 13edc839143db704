"""The 180-point grid as wide models and with halving, beside one probe at a time in plain torch."""

import argparse
import copy
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from sklearn.metrics import f1_score
from torch import nn

import featurestore
from benchmarks.figures import report
from featurestore.evaluation.setups import Setup
from featurestore.probes.classifier import LabelledVectors, Problem
from featurestore.probes.grid import PAPER_GRID, Point, points
from featurestore.probes.mlp.search import MlpProbe
from featurestore.probes.mlp.training import pace
from featurestore.util.runtimes.devices import choose_device

PATIENCE = 5
# Train rows, the width of each of two features, and epochs. A GPU gets Mocheg's size, where the peer is slow.
SIZES = {"quick": (64, 16, 4), "cpu": (512, 768, 20), "gpu": (11_669, 4096, 2)}


class PlainMlp(nn.Module):
    def __init__(self, widths: Sequence[int], hidden: int, dropout: float, classes: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.dropout = nn.Dropout(dropout)
        self.features = nn.ModuleList(nn.Linear(width, hidden) for width in widths)
        self.middle = nn.Linear(hidden * len(widths), max(1, hidden * len(widths) // 8))
        self.out = nn.Linear(self.middle.out_features, classes)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        parts = [layer(part) for layer, part in zip(self.features, vectors.split(self.widths, dim=1), strict=True)]
        return self.out(self.dropout(self.middle(self.dropout(torch.cat(parts, dim=1).relu())).relu()))


def train_plain(
    task: Problem, tensors: Sequence[torch.Tensor], point: Point, epochs: int, fused: bool = False
) -> tuple[float, list[float], dict[str, torch.Tensor]]:
    """The best epoch's val macro-F1, each epoch's val loss, and the best weights."""
    vectors, labels, val_vectors, val_labels = tensors
    torch.manual_seed(task.seed)
    model = PlainMlp(task.widths, point.hidden, point.dropout, task.classes).to(vectors.device)
    loss = nn.CrossEntropyLoss(len(labels) / (task.classes * labels.bincount()))
    optimizer = torch.optim.Adam(model.parameters(), point.lr, fused=fused or None)
    steps = epochs * math.ceil(len(labels) / point.batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: pace(min(step, steps - 1), steps))
    shuffle = torch.Generator().manual_seed(task.seed)
    losses = []
    best = (math.inf, -1, val_labels, {})
    for epoch in range(epochs):
        model.train()
        for rows in torch.randperm(len(labels), generator=shuffle).to(vectors.device).split(point.batch_size):
            optimizer.zero_grad()
            loss(model(vectors[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            logits = model.eval()(val_vectors)
        losses.append(loss(logits, val_labels).item())
        if losses[-1] < best[0]:
            best = (losses[-1], epoch, logits.argmax(dim=1), copy.deepcopy(model.state_dict()))
        if epoch - best[1] >= PATIENCE:
            break
    return f1_score(task.val.labels, best[2].cpu(), average="macro"), losses, best[3]


def as_tensors(task: Problem, device: torch.device | str) -> list[torch.Tensor]:
    return [torch.from_numpy(each).to(device) for part in (task.train, task.val) for each in vars(part).values()]


def simulated(rows: int, widths: Sequence[int], seed: int = 0) -> Problem:
    """Three overlapping classes of uneven size."""
    random = np.random.default_rng(seed)
    width = sum(widths)
    centres = (random.standard_normal((3, width)) * 1.5 / width**0.5).astype(np.float32)

    def part(count: int) -> LabelledVectors:
        labels = random.choice(3, count, p=[0.45, 0.35, 0.2])
        return LabelledVectors(centres[labels] + random.standard_normal((count, width), np.float32), labels)

    return Problem(part(rows), part(rows // 4), tuple(widths), 3, seed)


def stored(location: str, text: str, dataset: str | None, seed: int) -> Problem:
    store = featurestore.open(location)
    setup = Setup(store, text, store.dataset(dataset))
    train = setup.join("train")
    val = setup.join("val")
    classes = np.unique(train.labels)
    parts = (LabelledVectors(rows.vectors(), np.searchsorted(classes, rows.labels)) for rows in (train, val))
    return Problem(*parts, tuple(each.width for each in train.selections), len(classes), seed)


def timed(work: Callable[[], float]) -> tuple[float, float]:
    start = time.perf_counter()
    score = work()  # a number on the host, so the device has finished
    return time.perf_counter() - start, score


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", default="store")
    parser.add_argument("--dataset")
    parser.add_argument("--setup", help="stored vectors with a train and a val split, in place of simulated ones")
    options = parser.parse_args(argv)
    device = choose_device(options.device)
    rows, width, epochs = SIZES["quick" if options.quick else "gpu" if device.type == "cuda" else "cpu"]
    if options.setup:
        task = stored(options.store, options.setup, options.dataset, options.seed)
        epochs = 20
    else:
        task = simulated(rows, (width, width), options.seed)
    epochs = options.epochs or epochs
    tensors = as_tensors(task, device)
    grid = PAPER_GRID | {"hidden": [16], "dropout": [0.1]} if options.quick else PAPER_GRID

    def plain(fused: bool, axes: dict = grid, epochs: int = epochs) -> float:
        return max(train_plain(task, tensors, point, epochs, fused)[0] for point in points(axes))

    def wide(halving: bool, axes: dict = grid, epochs: int = epochs) -> float:
        return MlpProbe(axes, halving, epochs, PATIENCE, str(device)).fit(task).val_score

    plain(False, {}, 1), plain(True, {}, 1), wide(False, {}, 1)  # loads each one's kernels
    results = {
        "one at a time, plain Adam": timed(lambda: plain(False)),
        "one at a time, fused Adam": timed(lambda: plain(True)),
        "fstore probe --grid": timed(lambda: wide(False)),
    }
    if epochs > 3:
        results["fstore probe --grid --halving"] = timed(lambda: wide(True))
    (slow, _), (fused, _), *_ = results.values()
    lines = [(name, seconds, slow / seconds, fused / seconds, score) for name, (seconds, score) in results.items()]
    shape = f"{len(task.train.labels):,} × {' + '.join(map(str, task.widths))}"
    title = f"{len(points(grid))} probes, {shape}, up to {epochs} epochs, {device}"
    headers = [title, "seconds", "× plain", "× fused", "winner's val macro-F1"]
    report(lines, headers, floatfmt=("", ".1f", ".1f", ".1f", ".3f"))


if __name__ == "__main__":
    main()
