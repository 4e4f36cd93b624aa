"""A user's loss that comes with its own derivatives and conjugate."""

from typing import Any, Protocol

from torch import Tensor

from torch_psdca.losses.base import Loss
from torch_psdca.losses.placed import Place, Placed

METHODS = ("value", "derivative", "curvature", "conjugate", "project")


class Methods(Protocol):
    """An object with all of `METHODS`, as a `Loss` has them, and perhaps `encode`."""

    def value(self, predictions: Tensor, targets: Tensor, /) -> Tensor: ...


class Written(Loss):
    """A user's `methods` as a `Loss`."""

    users = True

    def __init__(self, methods: Any, place: Place | None = None) -> None:
        self.methods: Loss = methods
        self.place = place
        self.name = type(methods).__name__.lower()
        self.encodes = hasattr(methods, "encode")

    def value(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return Placed(self.methods.value, self.place)(predictions, targets)

    def derivative(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return Placed(self.methods.derivative, self.place)(predictions, targets)

    def curvature(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return Placed(self.methods.curvature, self.place)(predictions, targets)

    def conjugate(self, duals: Tensor, targets: Tensor) -> Tensor:
        return Placed(self.methods.conjugate, self.place)(duals, targets)

    def project(self, duals: Tensor, targets: Tensor) -> Tensor:
        return Placed(self.methods.project, self.place)(duals, targets)

    def encode(self, labels: Tensor, out_features: int) -> Tensor:
        encode = Placed(self.methods.encode, self.place) if self.encodes else super().encode
        return encode(labels, out_features)
