"""The Metropolis-adjusted Langevin algorithm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal, uniform
from torch_psdca.samplers.finite_sum import FiniteSum
from torch_psdca.samplers.langevin import Draw, Langevin


class MALA(Langevin):
    """ULA's proposal θ′, accepted with probability min(1, e^−U(θ′)·q(θ|θ′) / (e^−U(θ)·q(θ′|θ))).

    It makes `steps` proposals, and targets exp(−U) exactly at any `step_size`.
    """

    name = "mala"

    def chain(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Iterator[Draw]:
        energy, gradient = target.energy_and_gradient(positions)
        while True:
            noise = normal(positions.shape, positions, generator)
            chances = uniform(energy.shape, energy, generator)
            positions, energy, gradient, probabilities = target.fused(
                self._step, positions, energy, gradient, noise, chances
            )
            yield Draw(positions, acceptance=probabilities)

    def _step(self, *tensors: Tensor, target: FiniteSum) -> tuple[Tensor, ...]:
        positions, energy, gradient, noise, chances = tensors
        proposal = self._diffuse(positions, gradient, noise)
        new_energy, new_gradient = target.energy_and_gradient(proposal)
        # log q(θ|θ′) − log q(θ′|θ), as a difference of two squares.
        midway = (proposal - positions).add_(gradient - new_gradient, alpha=self.step_size / 2)
        transition = torch.linalg.vecdot(midway, gradient + new_gradient) / 2
        probabilities = (energy - new_energy + transition).clamp_(max=0).exp_()
        accepted = chances < probabilities
        return (
            torch.where(accepted[:, None], proposal, positions),
            torch.where(accepted, new_energy, energy),
            torch.where(accepted[:, None], new_gradient, gradient),
            probabilities,
        )
