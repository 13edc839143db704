"""The paper's MLP, many at once: probes of one width share each product, and differ in learning rate and dropout.

Activations are laid out as (probe, unit, row), so that all first layers are one tall matrix. The backward pass is
written out, because autograd's bookkeeping would cost more than the small layers do.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from featurestore.probes.grid import Point
from featurestore.probes.mlp.criteria import CRITERIA
from featurestore.util.runtimes.torch_compat import adam_step, onednn_linear

ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


def middle_width(hidden: int, features: int) -> int:
    """h/8 for one feature, h/4 for two and h/2 for four: an eighth of what comes in."""
    return max(1, hidden * features // 8)


def initial_weights(widths: Sequence[int], hidden: int, classes: int, seed: int) -> dict[str, Tensor]:
    """What nn.Linear draws, from a generator of our own."""
    random = torch.Generator().manual_seed(seed)
    middle = middle_width(hidden, len(widths))
    shapes = {f"features.{index}": (hidden, width) for index, width in enumerate(widths)}
    shapes |= {"middle": (middle, hidden * len(widths)), "out": (classes, middle)}
    return {
        f"{layer}.{name}": nn.init.uniform_(torch.empty(shape), -(inputs**-0.5), inputs**-0.5, generator=random)
        for layer, (outputs, inputs) in shapes.items()
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))
    }


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T. On the CPU it goes to oneDNN, since torch's default leaves AVX-512 unused on AMD processors."""
    # A strided `right` would get oneDNN's reference kernel, which is thousands of times slower.
    return onednn_linear(left, right.contiguous()) if left.is_cpu else left @ right.T


def batched_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, for each probe.

    On CUDA, torch hands a `bmm` of inner size 1 to a Triton kernel, which needs a C compiler. Broadcasting needs none.
    """
    if left.shape[2] == 1:
        return left * right if bias is None else torch.addcmul(bias, left, right)
    return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)


class WideMlp:
    """Probes of one width. All start from the same weights and get the same noise, so none depends on the others."""

    def __init__(
        self,
        points: Sequence[Point],
        widths: Sequence[int],
        classes: int,
        seed: int,
        device: torch.device,
        task: str = "classes",
    ) -> None:
        self.criterion = CRITERIA[task]
        self.widths = list(widths)
        self.hidden = points[0].hidden
        start = initial_weights(widths, self.hidden, classes, seed)
        self.weights = {name: torch.stack([each.to(device)] * len(points)) for name, each in start.items()}
        self.means = {name: torch.zeros_like(each) for name, each in self.weights.items()}
        self.squares = {name: torch.zeros_like(each) for name, each in self.weights.items()}
        self.steps = torch.zeros((), device=device)
        self.random = torch.Generator(device).manual_seed(seed + 1)
        self._arrange(points)

    def keep(self, chosen: Sequence[int]) -> None:
        for state in (self.weights, self.means, self.squares):
            for name in state:
                state[name] = state[name][list(chosen)]
        self._arrange([self.points[index] for index in chosen])

    def weights_of(self, index: int) -> dict[str, Tensor]:
        return {name: each[index].clone() for name, each in self.weights.items()}

    def logits(self, vectors: Tensor) -> Tensor:
        return self._layer("out", self._layer("middle", self._first_layer(vectors).relu_()).relu_())

    def step(self, vectors: Tensor, targets: Tensor, pace: float) -> Tensor:
        """One step of Adam at `pace` times each learning rate."""
        hidden = self._first_layer(vectors)
        hidden_gate = self._gate(hidden)
        middle = self._layer("middle", hidden.mul_(hidden_gate))
        middle_gate = self._gate(middle)
        losses, error = self.criterion.mean_and_slopes(self._layer("out", middle.mul_(middle_gate)), targets)

        gradients: dict[str, Tensor] = {}
        for name, inputs, gate in (("out", middle, middle_gate), ("middle", hidden, hidden_gate)):
            gradients[f"{name}.weight"] = batched_product(error, inputs.mT)
            gradients[f"{name}.bias"] = error.sum(dim=2)
            error = batched_product(self.weights[f"{name}.weight"].mT, error).mul_(gate)
        pieces = zip(error.split(self.hidden, dim=1), vectors.split(self.widths, dim=1), strict=True)
        for index, (part, inputs) in enumerate(pieces):
            slopes = product(part.flatten(0, 1), inputs.T)
            gradients[f"features.{index}.weight"] = slopes.view(len(part), self.hidden, -1)
            gradients[f"features.{index}.bias"] = part.sum(dim=2)
        self._update([gradients[name] for name in self.weights], pace)
        return losses

    def _arrange(self, points: Sequence[Point]) -> None:
        self.points = list(points)
        self.dropout = torch.tensor([point.dropout for point in points], device=self.steps.device).view(-1, 1, 1)
        self.boost = 1 / (1 - self.dropout)
        # Fused Adam takes one rate a call, so neighbours with the same rate are updated together.
        rates = [(lr, len(list(same))) for lr, same in itertools.groupby(point.lr for point in points)]
        self.rates = [lr for lr, _ in rates]
        self.sizes = [size for _, size in rates]
        self.state_by_rate = [self._by_rate([*state.values()]) for state in (self.weights, self.means, self.squares)]

    def _by_rate(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        return list(zip(*(each.split_with_sizes(self.sizes) for each in tensors), strict=True))

    def _update(self, gradients: Sequence[Tensor], pace: float) -> None:
        steps = [self.steps.add_(1)] * len(gradients)
        for lr, slopes, weights, means, squares in zip(
            self.rates, self._by_rate(gradients), *self.state_by_rate, strict=True
        ):
            adam_step(weights, slopes, means, squares, steps, lr=lr * pace, **ADAM)

    def _first_layer(self, vectors: Tensor) -> Tensor:
        outputs = []
        for index, inputs in enumerate(vectors.split(self.widths, dim=1)):
            weight = self.weights[f"features.{index}.weight"]
            bias = self.weights[f"features.{index}.bias"]
            outputs.append(product(weight.flatten(0, 1), inputs).view(*bias.shape, -1).add_(bias.unsqueeze(2)))
        return torch.cat(outputs, dim=1)

    def _layer(self, name: str, inputs: Tensor) -> Tensor:
        return batched_product(self.weights[f"{name}.weight"], inputs, self.weights[f"{name}.bias"].unsqueeze(2))

    def _gate(self, units: Tensor) -> Tensor:
        """ReLU and dropout as one factor, which serves the backward pass too."""
        noise = torch.rand(units.shape[1:], generator=self.random, device=units.device)
        return torch.ge(noise, self.dropout, out=torch.empty_like(units)).mul_(self.boost).mul_(units.sign().relu_())
