"""What re-weighting asks of a dual update."""

import math
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.problem import Problem


class Reweighted(NamedTuple):
    """New duals, and the weights that follow them.

    Attributes:
        rise: How much the update raised the dual objective.
        effort: The iterations that the next update should try. Knowing them spares a GPU the waits.
    """

    duals: Tensor
    weights: Weights
    rise: float = 0.0
    effort: int = 1


class DualUpdate(Protocol):
    """Raises the dual on fixed particles. Changes none of its arguments."""

    name: ClassVar[str]

    def period(self, rows: int) -> int:
        """How many rows are updated between two resamplings."""

    def draw_rows(self, rows: int, generator: torch.Generator) -> Tensor | None:
        """One epoch's rows, in order. None is all of them at once."""

    def reweight(
        self,
        problem: Problem,
        features: FeatureSet,
        weights: Weights,
        duals: Tensor,
        rows: Tensor | None,
        lr: float,
        effort: int = 1,
    ) -> Reweighted: ...


def require_finite_duals(summary: float) -> None:
    if not math.isfinite(summary):
        raise RuntimeError(
            "the dual update met NaN or infinity: check the loss's derivative, curvature and "
            "conjugate. The model and optimizer keep their last good state"
        )
