"""The objective, for a neuron with solved output weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.rotation import unrotated
from torch_psdca.data.blocks import Blocks
from torch_psdca.losses import RowLoss
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.split import Rows, Split


@dataclass(frozen=True, kw_only=True)
class SolvedProblem(Problem):
    """A position is a particle's hidden weights, its K output weights, and the K intercepts.

    Attributes:
        split: The same rows, as the mini-batch phase takes them.
        has_intercept: Without one, the intercepts are held at 0.
        rows_elsewhere: The number of rows that other ranks hold.
    """

    hidden: Hidden
    split: Split
    output_scale: float
    has_intercept: bool
    rows_elsewhere: int = 0

    @staticmethod
    def at_ridge(hidden: Hidden, loss: RowLoss, ridge: float, scale: float) -> "SolvedProblem":
        """With an intercept, a prior deviation of 1, and nλ2/R² equal to `ridge`."""
        lambda2 = ridge * scale**2 / len(loss)
        return SolvedProblem(
            hidden=hidden,
            loss=loss,
            split=Split.without_held_out(hidden, loss),
            output_scale=scale,
            has_intercept=True,
            lambda1=lambda2 / 2,
            lambda2=lambda2,
        )

    @property
    def like(self) -> Tensor:
        return self.hidden.like

    @property
    def scale(self) -> float:
        return self.output_scale

    @property
    def rows(self) -> int:
        return len(self.loss) + self.rows_elsewhere

    def mean(self, values: Tensor) -> Tensor:
        return self.hidden.summed(values.sum(0)) / self.rows

    @cached_property
    def mean_factor(self) -> Tensor:
        """That of the loss, on the rows of all ranks."""
        factors = self.loss.factors
        return self.loss.targets.new_ones(()) if factors is None else self.mean(factors.mean(1))

    def on(self, rows: Rows) -> "SolvedProblem":
        """The same on a few of each rank's rows."""
        count = len(rows.loss)
        return replace(
            self,
            hidden=replace(self.hidden, parts=Blocks.held([rows.inputs])),
            loss=rows.loss,
            rows_elsewhere=sum(self.hidden.ranks.row_holders(count)) - count,
        )

    def positions(self, particles: Tensor) -> Tensor:
        """The intercepts start at 0."""
        outputs = self.hidden.outputs
        weights, output_weights = particles.tensor_split([-outputs], 1)
        if self.hidden.basis is not None:
            weights = weights @ self.hidden.basis
        return functional.pad(torch.cat([weights, output_weights], 1), (0, outputs))

    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        outputs = self.hidden.outputs
        weights, output_weights, _ = positions.tensor_split([-2 * outputs, -outputs], 1)
        if self.hidden.basis is not None:
            weights = unrotated(weights, self.hidden.basis, unseen_std, generator)
        return torch.cat([weights, output_weights], 1)

    def intercepts(self, positions: Tensor) -> Tensor:
        return positions[:, -self.hidden.outputs :].mean(0)


def require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise RuntimeError(
            "an epoch met NaN or infinity: the neuron, its gradient or the loss is not finite. The "
            "model and optimizer keep their last good state"
        )
