"""What the solver asks of a sampler."""

from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.potential import Potential


class Moved(NamedTuple):
    """The new positions, and the mean probability of acceptance: NaN if any proposal's was."""

    positions: Tensor
    acceptance: Tensor


@runtime_checkable
class Sampler(Protocol):
    """A Markov kernel for exp(−U). It holds no state: the caller keeps the current step size."""

    # The least that a stage counts towards renewing the particles. See `checks/drift.py`.
    least_renewal: ClassVar[float]
    name: ClassVar[str]  # In a checkpoint.

    @property
    def step_size(self) -> float:
        """The step size to start from."""

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        """Run one Langevin stage, without waiting for the host."""

    def adapt(self, step_size: float, acceptance: float) -> float:
        """The step size for the next stage."""
