"""The objective: P(p) = (1/n) Σ ℓ_i(E_p[h_i]) + λ1·E_p‖θ‖² + λ2·E_p[log p]."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torch_psdca.core.precision import LOSS_ROUNDING
from torch_psdca.losses import RowLoss


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """A neuron bound to this rank's training rows, with their loss and the two λ.

    A problem fixes the coordinates in which particles move. A particle in those coordinates is
    called a position.
    """

    loss: RowLoss
    lambda1: float = 1.0
    lambda2: float = 1.0

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """A tensor on the device and in the dtype of the positions."""

    @property
    @abstractmethod
    def scale(self) -> float:
        """R, the factor on the neuron."""

    @abstractmethod
    def positions(self, particles: Tensor) -> Tensor:
        """From the user's coordinates."""

    @abstractmethod
    def particles(self, positions: Tensor, unseen_std: float, generator: torch.Generator) -> Tensor:
        """In the user's coordinates. Directions that no row reaches are drawn with `unseen_std`."""

    def intercepts(self, positions: Tensor) -> Tensor | None:
        """One for each output, if the positions hold any."""
        return None

    @property
    def rows(self) -> int:
        """n, over all ranks."""
        return len(self.loss)

    def mean(self, values: Tensor) -> Tensor:
        """Over the rows of all ranks."""
        return values.sum(0) / self.rows

    def with_lambdas(self, lambda1: float, lambda2: float) -> Self:
        return replace(self, lambda1=lambda1, lambda2=lambda2)

    @property
    def lambdas(self) -> tuple[float, float]:
        return self.lambda1, self.lambda2

    @property
    def device(self) -> torch.device:
        return self.loss.targets.device

    @property
    def coupling(self) -> float:
        """1/(nλ2), the factor on Σ g_i·h_i in the potential."""
        return 1 / (self.rows * self.lambda2)

    @property
    def prior_std(self) -> float:
        return math.sqrt(self.lambda2 / (2 * self.lambda1))

    def fenchel_gap(self, predictions: Tensor, duals: Tensor) -> Tensor:
        """(1/n) Σ [ℓ_i(f_i) + ℓ*_i(g_i) − f_i·g_i], which is P(q) − D(g) less λ2·KL(q ‖ p[g]).

        It means something only on particles that g was not fitted to. On the others it falls to
        zero whatever the truth. No row's term can be negative. If one is, past rounding, that term
        is the result, for `require_sound` to refuse.
        """
        values = self.loss.value(predictions)
        products = (predictions * duals).sum(1)
        terms = values + self.loss.conjugate(duals) - products
        sizes = 1 + values.abs() + products.abs()
        worst = terms.add(sizes, alpha=LOSS_ROUNDING).min()
        return worst.where(worst < 0, self.mean(terms.clamp(min=0)))


def require_sound(gap: float) -> None:
    if gap < 0:
        raise RuntimeError(
            f"a row's duality gap is {gap:.3g}, but none can be negative. The loss is not convex, "
            "or its methods disagree: check its conjugate. The model and optimizer keep their last "
            "good state"
        )
