"""The loss for several classes. It is the only built-in one that couples the outputs."""

import torch
from torch import Tensor

from torch_psdca.core.precision import ROUNDING
from torch_psdca.losses.base import Loss, listed
from torch_psdca.losses.hessian import MIN_CURVATURE, Root, SoftmaxRoot

# A row's probabilities may miss a sum of 1 by this much. It lets through rounding to bfloat16.
SUM_TOLERANCE = 2**-7


class CrossEntropy(Loss):
    """ℓ = log Σ exp f − y·f for class probabilities y. ℓ*(g) = Σ s·log s, at s = g + y.

    Its duals keep s in the simplex. Its Hessian is diag(p) − ppᵀ, where p is the softmax of f.
    """

    name = "crossentropy"
    on_labels = True
    coupled = True

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        if out_features < 2:
            raise ValueError(
                "cross-entropy needs one output for each class, but the model has "
                'out_features=1. Raise it, or use loss="logistic"'
            )
        if labels.shape[1] == out_features:
            sums = labels.sum(1, keepdim=True)
            bad = ((labels < 0) | ((sums - 1).abs() > SUM_TOLERANCE)).any(1).nonzero()
            if len(bad):
                raise ValueError(
                    f"y has a column for each class, but row {int(bad[0])} (counted from 0) does "
                    "not hold probabilities that sum to 1"
                )
            return labels / sums
        if labels.shape[1] != 1:
            raise ValueError(
                f"y has {labels.shape[1]} values a row. Cross-entropy takes one label, or "
                f"out_features={out_features} probabilities"
            )
        outside = labels[(labels < 0) | (labels >= out_features) | (labels != labels.round())]
        if len(outside):
            raise ValueError(
                f"with out_features={out_features}, cross-entropy takes the labels 0 to "
                f"{out_features - 1}, but y has {listed(outside)}"
            )
        return labels.new_zeros(len(labels), out_features).scatter_(1, labels.long(), 1)

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return predictions.logsumexp(-1) - (targets * predictions).sum(-1)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return _softmax(predictions) - targets

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        probabilities = _softmax(predictions)
        return probabilities * (1 - probabilities)

    def root(
        self, predictions: Tensor, targets: Tensor, factors: Tensor | float, duals: Tensor | None
    ) -> Root:
        """With `duals` it is the root of the secant, for the reason that `Loss.secant` gives."""
        weights = (factors * _softmax(predictions)).clamp(min=MIN_CURVATURE)
        if duals is None:
            return SoftmaxRoot(weights)
        at_duals = duals + factors * targets
        run = (at_duals / weights).log()
        secant = (at_duals - weights) / run
        is_known = (at_duals > MIN_CURVATURE) & (run.abs() > ROUNDING)
        return SoftmaxRoot(secant.where(is_known, weights))

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        s = duals + targets
        return torch.xlogy(s, s).sum(-1)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        """Lower all of s by the level at which its positive parts sum to 1."""
        s = duals + targets
        counts = torch.arange(1, s.shape[-1] + 1, device=s.device)
        levels = (s.sort(dim=-1, descending=True).values.cumsum(-1) - 1) / counts
        return (s - levels.amax(-1, keepdim=True)).clamp_(min=0) - targets


def _softmax(predictions: Tensor) -> Tensor:
    """Over the classes. Where those are few and come last, PyTorch takes six times as long."""
    return predictions.movedim(-1, 0).softmax(0).movedim(0, -1)
