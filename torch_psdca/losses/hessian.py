"""A square root S of the loss's Hessian on each row, for the Newton steps."""

from typing import Self

import torch
from torch import Tensor

MIN_CURVATURE = 1e-6  # Keeps S invertible where the loss is flat.


class Root:
    """S = diag √w, for the Hessian diag(w). All arguments are `[n, K]`."""

    def __init__(self, curvature: Tensor) -> None:
        self._diagonal = curvature.clamp(min=MIN_CURVATURE).sqrt()

    def __getitem__(self, rows: slice) -> Self:
        part = object.__new__(type(self))
        for name, values in self.__dict__.items():
            setattr(part, name, values[rows])
        return part

    def squared(self, values: Tensor) -> Tensor:
        """The Hessian times these."""
        return self.times(self.transposed(values))

    def times(self, z: Tensor) -> Tensor:
        return self._diagonal * z

    def transposed(self, values: Tensor) -> Tensor:
        return self._diagonal * values

    def solve(self, change: Tensor) -> Tensor:
        """A z with S·z equal to this change of the duals."""
        return change / self._diagonal


class SoftmaxRoot(Root):
    """S = (I − p·1ᵀ)·diag √w, for the Hessian diag(w) − w·pᵀ, where p = w/Σw."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__(weights)
        squares = self._diagonal.square()
        self._shares = squares / squares.sum(1, keepdim=True)

    def times(self, z: Tensor) -> Tensor:
        scaled = self._diagonal * z
        return scaled.addcmul_(self._shares, scaled.sum(1, keepdim=True), value=-1)

    def transposed(self, values: Tensor) -> Tensor:
        return self._diagonal * (values - (self._shares * values).sum(1, keepdim=True))


class DenseRoot(Root):
    """S is the Cholesky factor of any Hessian, `[n, K, K]`."""

    def __init__(self, hessians: Tensor) -> None:
        diagonal = hessians.diagonal(dim1=1, dim2=2)
        jitter = MIN_CURVATURE * diagonal.amax(1, keepdim=True).clamp(min=1).expand_as(diagonal)
        self._factor: Tensor = torch.linalg.cholesky_ex(hessians + jitter.diag_embed()).L

    def times(self, z: Tensor) -> Tensor:
        return (self._factor * z[:, None]).sum(2)

    def transposed(self, values: Tensor) -> Tensor:
        return (self._factor * values[:, :, None]).sum(1)

    def solve(self, change: Tensor) -> Tensor:
        z: Tensor = torch.linalg.solve_triangular(self._factor, change[:, :, None], upper=False)
        return z[:, :, 0]
