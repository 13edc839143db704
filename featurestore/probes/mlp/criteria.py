"""The neural probes' loss for each task. Logits are laid out as (probe, output, row), and targets as (output, row)."""

import torch
from torch import Tensor
from torch.nn import functional


class Criterion:
    """A loss that is a mean over all the targets' cells."""

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each probe's summed loss."""
        raise NotImplementedError

    def mass(self, targets: Tensor) -> Tensor | int:
        """What the total is divided by."""
        return targets.numel()

    def mean_and_slopes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each probe's mean loss, and its derivative by each logit."""
        mass = self.mass(targets)
        return self.total(logits, targets) / mass, self._slopes(logits, targets).div_(mass)

    def _slopes(self, logits: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError


class CrossEntropy(Criterion):
    """The targets hold each row's weight at its class."""

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -(logits.log_softmax(dim=1) * targets).sum(dim=(1, 2))

    def mass(self, targets: Tensor) -> Tensor:
        return targets.sum()

    def mean_and_slopes(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        targets = targets / targets.sum()
        logs = logits.log_softmax(dim=1)
        return -(logs * targets).sum(dim=(1, 2)), logs.exp().mul_(targets.sum(dim=0)).sub_(targets)


class BinaryCrossEntropy(Criterion):
    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (functional.softplus(logits) - logits * targets).sum(dim=(1, 2))

    def _slopes(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.sigmoid(logits).sub_(targets)


class SquaredError(Criterion):
    """The targets are standardized."""

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).square().sum(dim=(1, 2))

    def _slopes(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).mul_(2)


CRITERIA = {"classes": CrossEntropy(), "multilabel": BinaryCrossEntropy(), "regression": SquaredError()}
