"""The tuned sampler: Metropolis-adjusted moves with momentum."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal, uniform
from torch_psdca.solvers.bounded.moves.base import Moved
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import Cloud


@dataclass(frozen=True)
class Momentum:
    """Hamiltonian moves on u = θ/σ, where U = Φ + ‖u‖²/2, with the prior integrated exactly.

    Draw v from N(0, I). Then repeat: v −= (e/2)·∇Φ, rotate each pair (u_j, v_j) by the angle e_j,
    and v −= (e/2)·∇Φ. Accept on the change of U + ‖v‖²/2. Here e_j = √(η/κ_j), and κ_j is the
    particles' mean of (∂_j U)², which under exp(−U) equals the mean curvature.

    Attributes:
        step_size: η, to start from.
        target_acceptance: η adapts to this. Lower takes longer steps, and wastes more of them.
        adaptation_rate: Higher follows a changing potential faster, and overshoots more.
        most_step_size: Higher takes longer to come back when the potential stiffens.
        most_angle: A move of half a turn would only mirror a particle, and not mix it.
        jitter: The most that a move's angles are shortened at random, which breaks resonances.
        least_renewal: An adapted step always mixes within a mode, though the features' variance may
            lie between modes. Waiting would not renew that part, so it is left to the mode search.
    """

    name = "momentum"

    step_size: float = 0.3
    leapfrog_steps: int = 3
    target_acceptance: float = 0.75
    adaptation_rate: float = 2.0
    most_step_size: float = 1.5
    most_angle: float = 0.7
    jitter: float = 0.3
    least_renewal: float = 0.15

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        """The gradients may be coarse, and U is exact. Velocities are in θ's units, σ·v."""
        steering = potential.coarse()
        is_coarse = steering is not potential
        variance = potential.prior_std**2
        positions = cloud.positions
        _, gradient = steering.data_gradient(positions, cloud.features)
        curvature = positions.add(gradient, alpha=variance).square_().mean(0).div_(variance)
        angles = (step_size / curvature.clamp_(min=1)).sqrt_().clamp_(max=self.most_angle)
        angles *= 1 - self.jitter * uniform((1,), positions, generator)
        cos = angles.cos()
        sin = angles.sin()

        velocity = normal(positions.shape, positions, generator).mul_(potential.prior_std)
        before = _total_energy(potential, cloud, velocity)
        for step in range(self.leapfrog_steps):
            kick = 0.5 if step == 0 else 1  # The two half kicks between turns are taken as one.
            velocity.addcmul_(angles, gradient, value=-variance * kick)
            turned = (cos * positions).addcmul_(sin, velocity)
            velocity.mul_(cos).addcmul_(sin, positions, value=-1)
            positions = turned
            # Both ends of a move take their gradient from exact features, so that it reverses.
            is_last = step == self.leapfrog_steps - 1
            known = potential.cloud(positions).features if is_last and is_coarse else None
            proposal, gradient = steering.data_gradient(positions, known)
        velocity.addcmul_(angles, gradient, value=-variance / 2)
        if is_coarse:
            potential.work += steering.work

        chances = (before - _total_energy(potential, proposal, velocity)).clamp_(max=0).exp_()
        accepted = uniform(chances.shape, chances, generator) < chances
        return Moved(positions.where(accepted[:, None], cloud.positions), chances.mean())

    def adapt(self, step_size: float, acceptance: float) -> float:
        factor = math.exp(self.adaptation_rate * (acceptance - self.target_acceptance))
        return min(step_size * factor, self.most_step_size)


def _total_energy(potential: Potential, cloud: Cloud, velocity: Tensor) -> Tensor:
    speeds = torch.linalg.vecdot(velocity, velocity)
    return potential.energy(cloud).add_(speeds, alpha=0.5 / potential.prior_std**2)
