"""The Langevin diffusion at a fixed step, which every explicit sampler is built on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_psdca.arguments import count, positive
from torch_psdca.core.randomness import normal
from torch_psdca.samplers.estimators import Estimator
from torch_psdca.samplers.finite_sum import FiniteSum


class Draw(NamedTuple):
    """All chains' positions after a step, and the probability that each accepted it."""

    positions: Tensor
    acceptance: Tensor


@dataclass(frozen=True)
class Langevin(ABC):
    """`steps` steps of size η: an epoch's stage in `PSDCA`, and the whole chain in `sample`."""

    step_size: float
    steps: int
    name: ClassVar[str]  # In a checkpoint.

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", positive("step_size", self.step_size))
        object.__setattr__(self, "steps", count("steps", self.steps))

    @abstractmethod
    def chain(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Iterator[Draw]:
        """A draw for each step, without end."""

    def _diffuse(self, positions: Tensor, gradient: Tensor, noise: Tensor) -> Tensor:
        """θ − η·v + √(2η)·ξ."""
        moved = positions.add(noise, alpha=math.sqrt(2 * self.step_size))
        return moved.sub_(gradient, alpha=self.step_size)


class Unadjusted(Langevin):
    """Takes every step of the diffusion. Subclasses differ only in their estimate v of ∇f."""

    def chain(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Iterator[Draw]:
        estimate = self._estimator(target, positions, generator)
        certain = positions.new_ones(len(positions))
        while True:
            gradient = estimate(positions)
            noise = normal(positions.shape, positions, generator)
            positions = self._diffuse(positions, gradient, noise)
            yield Draw(positions, acceptance=certain)

    @abstractmethod
    def _estimator(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Estimator: ...
