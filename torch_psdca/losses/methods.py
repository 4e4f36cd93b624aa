"""A user's loss that comes with its own derivatives and conjugate."""

from typing import Any, Protocol

from torch import Tensor

from torch_psdca.losses.base import Loss

METHODS = ("value", "derivative", "curvature", "conjugate", "project")


class Methods(Protocol):
    """An object with all of `METHODS`, as a `Loss` has them, and perhaps `encode`."""

    def value(self, predictions: Tensor, targets: Tensor, /) -> Tensor: ...


class Written(Loss):
    users = True

    def __init__(self, methods: Any) -> None:
        self.methods: Loss = methods
        self.name, self.encodes = type(methods).__name__.lower(), hasattr(methods, "encode")

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return self.methods.value(predictions, targets)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return self.methods.derivative(predictions, targets)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return self.methods.curvature(predictions, targets)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        return self.methods.conjugate(duals, targets)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return self.methods.project(duals, targets)

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        return (self.methods.encode if self.encodes else super().encode)(labels, out_features)
