"""The pinball loss, smoothed so that it has a curvature and a duality gap."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.losses.base import Loss
from torch_psdca.losses.binary import negative_entropy

# The width is so many mean absolute residuals, over the fourth root of the rows (He, Pan, Tan and
# Zhou, 2023). More fits less noise in fewer epochs, and follows uneven noise less closely.
WIDTH = 3.0
FIRST_WIDTH = 0.6  # The same before any fit. So wide a loss still feels how far each target lies.
ORDINARY = 0.98  # Larger residuals than this share count as no larger.


@dataclass(frozen=True)
class Quantile(Loss):
    """ℓ = h·log(1 + exp(u/h)) − τ·u at u = f − y, for each output's `tilts` τ.

    That is the pinball loss of a target with logistic noise of the `width` h added. Its conjugate
    is ℓ*(g) = g·y + h·(s·log s + (1 − s)·log(1 − s)) at s = g + τ in [0, 1].

    The added noise would push the outer quantiles out. The `tilts` make up for that, by lying
    nearer to the middle than the `levels`. They are those until a fit has shown the residuals.
    """

    levels: tuple[float, ...] = (0.5,)
    width: float = 1.0
    tilts: tuple[float, ...] = ()

    on_residuals = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"quantile{self.levels}")

    @staticmethod
    def at(quantile: Any) -> "Quantile":
        """Check the user's level, or list of them."""
        levels = np.array(quantile, object, ndmin=1).tolist()
        if not levels or not all(
            isinstance(one, numbers.Real) and 0 < float(one) < 1 for one in levels
        ):
            raise ValueError(
                f"quantile must be a number strictly between 0 and 1, or a list of such, got "
                f"{quantile!r}"
            )
        return Quantile(levels=tuple(map(float, levels)))

    def for_spread(self, mean_deviation: float) -> "Quantile":
        return replace(self, width=FIRST_WIDTH * (mean_deviation or 1))

    def for_residuals(self, residuals: Tensor, rows: int, least_noise: float) -> "Quantile":
        """From a fit's y − f on some of so many `rows`. Its quantiles are then theirs."""
        sizes = residuals.abs()
        noise = float(sizes.clamp(max=sizes.quantile(ORDINARY)).mean())
        width = WIDTH * max(noise, least_noise) / rows**0.25
        offsets = residuals.quantile(residuals.new_tensor(self.levels))
        tilts = torch.sigmoid((offsets[:, None] - residuals) / width).mean(1)
        return replace(self, width=width, tilts=tuple(tilts.tolist()))

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        if labels.shape[1] != 1:
            raise ValueError(f"the quantile loss takes one target, but y has {labels.shape[1]}")
        if out_features != len(self.levels):
            raise ValueError(
                f"the model needs an output for each of the {len(self.levels)} levels in "
                f"quantile, but has out_features={out_features}"
            )
        return labels.repeat(1, out_features)

    def observed(self, targets: Tensor) -> Tensor:
        return targets[:, :1]

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        errors = predictions - targets
        rises = -self.width * functional.logsigmoid(-errors / self.width)
        return (rises - self._tilts(errors) * errors).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return torch.sigmoid((predictions - targets) / self.width) - self._tilts(predictions)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        scaled = (predictions - targets) / self.width
        return torch.sigmoid(scaled) * torch.sigmoid(-scaled) / self.width

    def inverse_derivative(self, duals: Tensor, targets: Tensor) -> Tensor:
        return targets + self.width * torch.logit(duals + self._tilts(duals))

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        shares = (duals + self._tilts(duals)).clamp(0, 1)  # The sum can round out of there.
        return (duals * targets).sum(-1) + self.width * negative_entropy(shares)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        tilts = self._tilts(duals)
        return duals.clamp(-tilts, 1 - tilts)

    def _tilts(self, like: Tensor) -> Tensor:
        return like.new_tensor(self.tilts or self.levels)
