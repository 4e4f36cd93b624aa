"""The objective, for a neuron with solved output weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.rotation import unrotated
from torch_psdca.losses import RowLoss
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Hidden


@dataclass(frozen=True, kw_only=True)
class SolvedProblem(Problem):
    """A position is a particle's hidden weights, its K output weights, and the K intercepts.

    Attributes:
        has_intercept: Without one, the intercepts are held at 0.
        rows_elsewhere: The number of rows that other ranks hold.
    """

    hidden: Hidden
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
