"""Losses on yes-or-no labels. Each is a sum over the outputs."""

import torch
from torch import Tensor

from torch_psdca.losses.base import Loss, listed


class _Margin(Loss):
    """A function of yf, for y = ±1, whose duals have s = −gy in [0, 1]."""

    on_labels = True

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        super().encode(labels, out_features)
        found = set(labels.unique().tolist())
        if not (found <= {-1, 1} or found <= {0, 1}):
            raise ValueError(
                f"this loss takes labels -1/+1, 0/1 or bool, but y has {listed(labels)}. For more "
                'classes, use loss="cross_entropy"'
            )
        return torch.where(labels > 0, 1, -1).to(labels.dtype)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return -targets * (-duals * targets).clamp(0, 1)


class Logistic(_Margin):
    """ℓ = log(1 + exp(−yf)), with ℓ*(g) = s·log s + (1 − s)·log(1 − s) at s = −gy in [0, 1]."""

    name = "logistic"

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return -torch.nn.functional.logsigmoid(targets * predictions).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return -targets * torch.sigmoid(-targets * predictions)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return torch.sigmoid(predictions) * torch.sigmoid(-predictions)

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        return -targets * torch.logit(-duals * targets)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        return negative_entropy(-duals * targets)


class SmoothedHinge(_Margin):
    """ℓ = 1/2 − yf up to yf = 0, (1 − yf)²/2 up to 1, and then 0. ℓ*(g) = s²/2 − s at s = −gy."""

    name = "smoothedhinge"

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        shortfall = 1 - targets * predictions
        s = shortfall.clamp(0, 1)
        return (s * (shortfall - s / 2)).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return -targets * (1 - targets * predictions).clamp(0, 1)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        margins = targets * predictions
        return ((margins >= 0) & (margins <= 1)).to(predictions.dtype)

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        return targets + duals

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        s = -duals * targets
        return (s * (s / 2 - 1)).sum(-1)


class Bernoulli(Loss):
    """The logistic loss on probabilities y: ℓ = log(1 + exp f) − yf. ℓ* has s = g + y."""

    name = "bernoulli"
    on_labels = True

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        super().encode(labels, out_features)
        outside = labels[(labels < 0) | (labels > 1)]
        if len(outside):
            raise ValueError(
                f"BCEWithLogitsLoss takes targets from 0 to 1, but y has {listed(outside)}. For "
                'labels -1/+1, use loss="logistic"'
            )
        return labels

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (-torch.nn.functional.logsigmoid(-predictions) - targets * predictions).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return torch.sigmoid(predictions) - targets

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return Logistic().curvature(predictions, targets)

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        return torch.logit(duals + targets)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        return negative_entropy(duals + targets)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return (duals + targets).clamp(0, 1) - targets


def negative_entropy(s: Tensor) -> Tensor:
    return (torch.xlogy(s, s) + torch.xlogy(1 - s, 1 - s)).sum(-1)
