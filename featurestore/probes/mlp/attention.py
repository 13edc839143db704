"""Probes of token states: MOCHEG's verifier for several features, and pooling by a learned query for one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from featurestore.errors import InputError
from featurestore.probes.classifier import Predictor, Problem, Weights
from featurestore.probes.grid import Point
from featurestore.probes.layers import UNITS, in_units
from featurestore.probes.mlp.modules import ModuleProbe, OneModule
from featurestore.probes.mlp.training import Network
from featurestore.scores.targets import Target
from featurestore.util.arrays.matrices import Scaler
from featurestore.util.arrays.tokens import LEADING, end_to_end
from featurestore.util.batching import padded_batches

TOKENS_AT_ONCE = 4096  # with padding
SCALING_TOKENS = 32_768  # about how many the mean and deviation are taken from


class AttentionProbe(ModuleProbe):
    """Trains a `TokenNetwork` by the neural probes' loop. Its vectors hold a row's `Tokens` for each feature."""

    kind = "attention"

    def __init__(self, standardize: bool, axes: dict[str, list[Any]], *training: Any) -> None:
        super().__init__("attention", TokenNetwork, axes, *training)
        self.standardize = standardize
        self.options["standardize_tokens"] = standardize

    def probe_batches(self, problem: Problem, chosen: Sequence[Point]) -> Iterator[list[Network]]:
        rows = problem.train.vectors
        images = [bool((tokens.ids < 0).all()) for tokens in rows[0]]
        scalers = [_scaler(rows[:, [place]]) for place in range(len(images))] if self.standardize else []
        for point in chosen:
            with self._seeded(problem.seed):
                network = TokenNetwork(problem.widths, images, problem.classes)
                for feature, scaler in zip(network.features, scalers, strict=False):
                    feature.load_state_dict({name: torch.from_numpy(each) for name, each in vars(scaler).items()})
                yield [OneModule(self.name, network.to(self.device), point, problem.classes, problem.target.task)]

    def predictor(
        self, widths: Sequence[int], classes: int, point: Point, weights: Weights, target: Target
    ) -> Predictor:
        return attention_predictor(widths, weights, target, self.device)


def attention_predictor(widths: Sequence[int], weights: Weights, target: Target, device: torch.device) -> Predictor:
    """A trained network as a function from rows of `Tokens` to probabilities."""
    with torch.device("meta"):
        network = TokenNetwork(widths, weights["images"].tolist(), len(weights["out.bias"]))
    state = {name: torch.tensor(each, device=device) for name, each in weights.items() if name != UNITS}
    network.load_state_dict(state, assign=True)

    @torch.no_grad()
    def probabilities(rows: np.ndarray) -> np.ndarray:
        if [tokens.vectors.shape[1] for tokens in rows[0]] != list(widths):
            raise InputError(f"The run takes tokens of {' and '.join(map(str, widths))} numbers, in that order.")
        return in_units(weights, target.activate(network(rows).cpu().numpy()))

    return probabilities


class TokenNetwork(nn.Module):
    """The first feature's tokens attend to each other feature's, which gives a stance toward it.

    Features of one kind, text or image, and of one width share an attention layer, and their stances are averaged.
    A lone feature is pooled by a learned query instead.
    """

    def __init__(self, widths: Sequence[int], images: Sequence[bool], classes: int) -> None:
        super().__init__()
        width = widths[0]
        self.register_buffer("images", torch.tensor(images))
        self.features = nn.ModuleList(map(_Feature, widths))
        kinds = list(zip(images, widths, strict=True))
        others = range(1, len(widths))
        self.groups = [[at for at in others if kinds[at] == kind] for kind in dict.fromkeys(kinds[1:])]
        self.attentions = nn.ModuleList(_Attention(width, widths[group[0]]) for group in self.groups)
        if self.groups:
            self.fusion = nn.Linear(2 * width, width)
        else:
            self.query = nn.Parameter(torch.zeros(width))  # so that it starts as the mean
        self.out = nn.Linear(width * max(1, len(self.groups)), classes)

    def forward(self, rows: np.ndarray) -> Tensor:
        """Logits for rows of `Tokens`. Rows of similar lengths go together, since padding costs time."""
        lengths = [sum(map(len, row)) for row in rows]
        batches = list(padded_batches(range(len(rows)), lengths.__getitem__, TOKENS_AT_ONCE))
        logits = torch.cat([self.out(self._pooled(rows[batch])) for batch in batches])
        return logits[np.argsort(np.concatenate(batches))]

    def _pooled(self, rows: np.ndarray) -> Tensor:
        claim, real = self.features[0]([row.vectors for row in rows[:, 0]])
        if not self.groups:
            scores = (claim @ self.query / math.sqrt(len(self.query))).masked_fill(~real, -math.inf)
            return (scores.softmax(dim=1)[..., None] * claim).sum(dim=1)
        by_group = []
        for attention, group in zip(self.attentions, self.groups, strict=True):
            stances = []
            for at in group:
                attended = attention(
                    claim, *self.features[at]([row.vectors[row.ids != LEADING] for row in rows[:, at]])
                )
                fused = functional.leaky_relu(self.fusion(torch.cat([attended - claim, attended * claim], dim=2)))
                stances.append(fused.masked_fill(~real[..., None], -math.inf).amax(dim=1))
            by_group.append(torch.stack(stances).mean(dim=0))
        return torch.cat(by_group, dim=1)


class _Feature(nn.Module):
    """Turns some rows' token vectors into one scaled, padded tensor, and a mask of the real tokens."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, rows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        lengths = np.array([len(row) for row in rows])
        padded = np.zeros((len(rows), lengths.max(), len(self.mean)), np.float32)
        for line, row in zip(padded, rows, strict=True):
            line[: len(row)] = row
        real = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(self.mean.device)
        return torch.from_numpy(padded).to(self.mean.device).sub_(self.mean).div_(self.scale), real


class _Attention(nn.Module):
    """One head of `nn.MultiheadAttention`, with its products reordered so that the longer side is never projected."""

    def __init__(self, width: int, other_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(other_width, width, bias=False)  # a bias would shift all of a token's scores alike
        self.value = nn.Linear(other_width, width)
        self.output = nn.Linear(width, width)

    def forward(self, claim: Tensor, other: Tensor, real: Tensor) -> Tensor:
        scores = self.query(claim) @ self.key.weight @ other.mT / math.sqrt(claim.shape[2])
        weights = scores.masked_fill(~real[:, None], -math.inf).softmax(dim=2)
        return self.output(self.value(weights @ other))


def _scaler(column: np.ndarray) -> Scaler:
    """The mean and deviation of a feature's tokens, from rows that are spread evenly over train."""
    step = math.ceil(sum(map(len, column[:, 0])) / SCALING_TOKENS)
    return Scaler.fit(end_to_end(column[::step]).vectors)
