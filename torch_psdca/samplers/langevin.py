"""The Langevin diffusion at a fixed step, which every explicit sampler is built on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.arguments import count, positive
from torch_psdca.core.randomness import normal
from torch_psdca.samplers.estimators import Estimator
from torch_psdca.samplers.finite_sum import FiniteSum
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.moves.base import Moved
from torch_psdca.solvers.bounded.moves.potential_sum import PotentialSum
from torch_psdca.solvers.bounded.potential import Potential


@dataclass(frozen=True)
class Langevin(ABC):
    """`steps` steps of size η: an epoch's stage in `PSDCA`, and the whole chain in `sample`."""

    step_size: float
    steps: int
    least_renewal: ClassVar[float] = 0.0  # A fixed step may leave the particles frozen.
    name: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", positive("step_size", self.step_size))
        object.__setattr__(self, "steps", count("steps", self.steps))

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        positions, acceptance = cloud.positions, cloud.positions.new_zeros(())
        chain = self.chain(PotentialSum(potential), positions, generator)
        for step in islice(chain, self.steps):
            positions, probabilities = step
            acceptance += probabilities.mean()
        potential.work += len(positions) / 2  # Their features are still to be made.
        return Moved(positions, acceptance / self.steps)

    def adapt(self, step_size: float, acceptance: float) -> float:
        return self.step_size

    @abstractmethod
    def chain(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The positions after each step, with its probabilities of acceptance, without end."""

    def _diffuse(self, positions: Tensor, gradient: Tensor, noise: Tensor) -> Tensor:
        """θ − η·v + √(2η)·ξ."""
        moved = positions.add(noise, alpha=math.sqrt(2 * self.step_size))
        return moved.sub_(gradient, alpha=self.step_size)


class Unadjusted(Langevin):
    """Takes every step of the diffusion. Subclasses differ only in their estimate v of ∇f."""

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        # The neurons are bounded, so far from the origin only the prior acts. Past this limit the
        # chain is sure to diverge, though it may take many epochs to overflow.
        limit = 2 * potential.prior_std**2
        if self.step_size >= limit:
            raise RuntimeError(
                f"{type(self).__name__} diverges at step_size={self.step_size:g}. Lower it to well "
                f"under lambda2/lambda1 = {limit:g}"
            )
        return super().move(potential, cloud, step_size, generator)

    def chain(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        estimate = self._estimator(target, positions, generator)
        certain = positions.new_ones(len(positions))
        while True:
            gradient = estimate(positions)
            noise = normal(positions.shape, positions, generator)
            positions = self._diffuse(positions, gradient, noise)
            yield positions, certain

    @abstractmethod
    def _estimator(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Estimator: ...
