"""A loss with the targets and weights of a data set's rows."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_psdca.losses.base import Loss
from torch_psdca.losses.hessian import Root


@dataclass(frozen=True)
class RowLoss:
    """c_i·ℓ(f_i, y_i), whose conjugate is c_i·ℓ*(g_i/c_i). The methods are those of a `Loss`.

    Attributes:
        factors: c: sample weights, class weights and PyTorch's reductions. It is `[n, 1]`, or
            `[n, K]` where `base` is a sum over the outputs, or None for ones.
    """

    base: Loss
    targets: Tensor
    factors: Tensor | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice) -> "RowLoss":
        factors = None if self.factors is None else self.factors[rows]
        return RowLoss(self.base, self.targets[rows], factors)

    def index_select(self, rows: Tensor) -> "RowLoss":
        """As indexing by row numbers, in a third of the time."""
        factors = None if self.factors is None else self.factors.index_select(0, rows)
        return RowLoss(self.base, self.targets.index_select(0, rows), factors)

    def to(self, like: Tensor) -> "RowLoss":
        """Rounded as the inputs are, so float64 data gives what its float32 form gives."""
        factors = None if self.factors is None else self.factors.to(like).double()
        return RowLoss(self.base, self.targets.to(like).double(), factors)

    def times(self, factors: Tensor) -> "RowLoss":
        own = self.targets.new_ones(len(self), 1) if self.factors is None else self.factors
        return RowLoss(self.base, self.targets, own * factors)

    @property
    def mean_factor(self) -> float:
        return 1.0 if self.factors is None else float(self.factors.mean())

    @property
    def row_factors(self) -> Tensor:
        """Each row's mean one, `[n, 1]`."""
        if self.factors is None:
            return self.targets.new_ones(len(self), 1)
        return self.factors.mean(1, keepdim=True)

    @property
    def weighs_outputs_apart(self) -> bool:
        return self.factors is not None and self.factors.shape[1] > 1

    @cached_property
    def real(self) -> bool:
        """Whether the best prediction for every row is its own target."""
        if not self.base.users or self.base.encodes:
            return self.base.on_residuals
        return not self.derivative(self.targets).any()

    def value(self, predictions: Tensor) -> Tensor:
        return self._total(self.base.value(*self._split(predictions)))

    def derivative(self, predictions: Tensor) -> Tensor:
        return self._each(self.base.derivative(*self._split(predictions)))

    def curvature(self, predictions: Tensor) -> Tensor:
        return self._each(self.base.curvature(*self._split(predictions)))

    def conjugate(self, duals: Tensor) -> Tensor:
        if self.factors is None:
            return self.base.conjugate(duals, self.targets)
        # The division can round a dual out of the conjugate's domain.
        duals, targets = self._unscaled(duals)
        return self._total(self.base.conjugate(self.base.project(duals, targets), targets))

    def project(self, duals: Tensor) -> Tensor:
        return self._each(self.base.project(*self._unscaled(duals)))

    def root(self, predictions: Tensor, duals: Tensor | None = None) -> Root:
        """S, with S·Sᵀ the Hessian. Some losses allow for the `duals` that a step starts from."""
        if self.base.coupled:
            factors = 1.0 if self.factors is None else self.factors
            return self.base.root(predictions, self.targets, factors, duals)
        if duals is None:
            return Root(self.curvature(predictions))
        unscaled, _ = self._unscaled(duals)
        return Root(self._each(self.base.secant(*self._split(predictions), unscaled)))

    def _unscaled(self, duals: Tensor) -> tuple[Tensor, Tensor]:
        """The duals of the base loss, with the targets."""
        if self.factors is not None:
            duals = torch.where(self.factors > 0, duals / self.factors, 0)
        return self._split(duals)

    def _split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the targets, with one row for each factor."""
        if not self.weighs_outputs_apart:
            return values, self.targets
        return values.reshape(-1, 1), self.targets.reshape(-1, 1)

    def _each(self, values: Tensor) -> Tensor:
        """From the base loss's values on split rows, to ours for each output."""
        return values if self.factors is None else values.reshape(len(self), -1) * self.factors

    def _total(self, values: Tensor) -> Tensor:
        return values if self.factors is None else self._each(values).sum(1)
