"""What training asks of a loss, and the checks that the losses share."""

from typing import Protocol

from torch import Tensor


class Loss(Protocol):
    """A smooth loss that is convex in the predictions f.

    Predictions and duals g are float64 tensors `[n, K]`, for any subset of the rows. So are the
    targets y, unless the loss takes labels. Such a loss also has `encode(y, out_features)`, which
    checks the user's labels `[n, columns]` and returns the y that the other methods receive.
    """

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """ℓ(f), `[n]`."""

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """ℓ′(f), `[n, K]`."""

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """ℓ″(f) for each output, `[n, K]`: the diagonal of the Hessian."""

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        """ℓ*(g), the supremum over f of f·g − ℓ(f), `[n]`."""

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        """The nearest duals at which ℓ* is finite, `[n, K]`."""


def require_columns(labels: Tensor, out_features: int) -> None:
    if labels.shape[1] != out_features:
        raise ValueError(
            f"y has {labels.shape[1]} values a row, but the model has out_features={out_features}"
        )


def listed(labels: Tensor) -> str:
    found = labels.unique().tolist()
    more = f" and {len(found) - 10} more" if len(found) > 10 else ""
    return ", ".join(f"{label:g}" for label in found[:10]) + more
