"""Everything that a run carries from one step to the next."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.descent import Descent
from torch_psdca.features import no_features
from torch_psdca.plateau import Plateau
from torch_psdca.potential import Cloud
from torch_psdca.weights import Weights


class Reading(NamedTuple):
    """What an epoch measured after its particles moved, and before g was fitted to them."""

    gap: float = 0.0
    floor: float = 0.0
    acceptance: float = 1.0
    renewal: float = 0.0


@dataclass(frozen=True)
class State:
    """A step returns a new state and never writes to an old one's tensors, so it cannot half fail.

    Attributes:
        cloud: The active particles. Empty before the first epoch.
        duals: g, float64, `[n, K]`.
        step_size: The sampler's.
        epoch: The number of resamplings so far.
        lambdas: λ1 and λ2 at the last one.
        pending: The row updates still due before the next one.
        rise: How much this epoch's updates have raised the dual.
        shortened: Whether the weights cut one of them short.
        calm_epochs: Epochs in a row that had little left to gain at this particle count.
        lost: Whether the last search for a lost mode found one.
        clear_until: The last epoch that a look which found none still vouches for.
        origin: The fewest particles since the run started or started over, or 0 if λ has changed.
        descent: The fast start, while it lasts.
        work: Gradient evaluations.
    """

    cloud: Cloud
    weights: Weights
    duals: Tensor
    step_size: float
    epoch: int = 0
    lambdas: tuple[float, float] = (0.0, 0.0)
    pending: int = 0
    reading: Reading = field(default_factory=Reading)
    rise: float = 0.0
    shortened: bool = False
    calm_epochs: int = 0
    plateau: Plateau = field(default_factory=Plateau)
    lost: bool = False
    clear_until: int = 0
    origin: int = 0
    descent: Descent | None = None
    work: float = 0.0

    @staticmethod
    def initial(duals: Tensor, step_size: float) -> "State":
        cloud = Cloud(duals.new_empty(0, 0), no_features())
        return State(cloud, Weights(duals.new_empty(0)), duals, step_size)

    def with_duals_on(self, device: torch.device) -> "State":
        """The duals and the weights stay float64 wherever they go."""
        weights = Weights(self.weights.log.to(device))
        return replace(self, weights=weights, duals=self.duals.to(device))

    @property
    def active(self) -> int:
        return len(self.weights)

    @property
    def clear(self) -> bool:
        return self.epoch <= self.clear_until
