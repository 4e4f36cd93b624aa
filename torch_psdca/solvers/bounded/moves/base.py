"""What re-weighting asks of a sampler."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import Cloud


class Moved(NamedTuple):
    """The new positions, and the mean probability of acceptance: NaN if any proposal's was."""

    positions: Tensor
    acceptance: Tensor


class Sampler(Protocol):
    """A Markov kernel for exp(−U). It holds no state: the caller keeps the current step size."""

    @property
    def name(self) -> str:
        """What a checkpoint calls it."""

    @property
    def step_size(self) -> float:
        """The step size to start from."""

    @property
    def least_renewal(self) -> float:
        """The least that a stage counts towards renewing the particles, in the test of drift."""

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        """Run one Langevin stage, without waiting for the host."""

    def adapt(self, step_size: float, acceptance: float) -> float:
        """The step size for the next stage."""
