"""Losses on real targets. Each is a sum over the outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_psdca.losses.base import Loss, listed


class Squared(Loss):
    """ℓ = (f − y)²/2, with ℓ*(g) = g²/2 + gy."""

    name = "squared"
    on_residuals = True
    quadratic = True

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions - targets).square().sum(-1) / 2

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return predictions - targets

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return torch.ones_like(predictions)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        return (duals * (duals / 2 + targets)).sum(-1)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return duals


class Huber(Loss):
    """The squared loss within `delta` of y, and linear beyond. Its duals lie within ±`delta`."""

    on_residuals = True

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = delta
        self.name = f"huber({delta})"

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        slopes = self.derivative(predictions, targets)
        return (slopes * (predictions - targets - slopes / 2)).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return self.project(predictions - targets, targets)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return ((predictions - targets).abs() <= self.delta).to(predictions.dtype)

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        return targets + duals

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        return Squared().conjugate(duals, targets)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return duals.clamp(-self.delta, self.delta)


@dataclass(frozen=True)
class Poisson(Loss):
    """ℓ = exp f − y·f for a log rate f, with ℓ*(g) = s·log s − s at s = g + y ≥ 0.

    `full` adds Stirling's term for log y!, as PyTorch does. It moves no optimum.
    """

    name = "poisson"
    full: bool = False

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        negative = labels[labels < 0]
        if len(negative):
            raise ValueError(
                f"the Poisson loss takes counts from 0 up, but y has negative ones: "
                f"{listed(negative)}"
            )
        return super().encode(labels, out_features)

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions.exp() - targets * predictions + self._stirling(targets)).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return predictions.exp() - targets

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return predictions.exp()

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        return torch.log(duals + targets)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        s = duals + targets
        return (torch.xlogy(s, s) - s - self._stirling(targets)).sum(-1)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return duals.maximum(-targets)

    def _stirling(self, y: Tensor) -> Tensor | float:
        if not self.full:
            return 0
        return (y * y.log() - y + (2 * torch.pi * y).log() / 2).where(y > 1, 0)
