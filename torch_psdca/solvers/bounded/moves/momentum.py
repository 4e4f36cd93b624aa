"""The tuned sampler: Metropolis-adjusted moves with momentum."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal, uniform
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.moves.base import Moved
from torch_psdca.solvers.bounded.potential import Potential

TARGET_ACCEPTANCE = 0.75  # Lower takes longer steps, and wastes more of them.
ADAPTATION_RATE = 2.0  # Higher follows a changing potential faster, and overshoots more.
MAX_STEP_SIZE = 1.5  # Higher takes longer to come back when the potential stiffens.
MAX_ANGLE = 0.7  # A move of half a turn would only mirror a particle, and not mix it.
JITTER = 0.3  # More breaks resonances better, and shortens the mean step.


@dataclass(frozen=True)
class Momentum:
    """Hamiltonian moves on u = θ/σ, where U = Φ + ‖u‖²/2, with the prior integrated exactly.

    Draw v from N(0, I). Then repeat: v −= (e/2)·∇Φ, rotate each pair (u_j, v_j) by the angle e_j,
    and v −= (e/2)·∇Φ. Accept on the change of U + ‖v‖²/2. Here e_j = √(η/κ_j), and κ_j is the
    particles' mean of (∂_j U)², which under exp(−U) equals the mean curvature.
    """

    step_size: float = 0.3
    leapfrog_steps: int = 3
    name: ClassVar[str] = "momentum"
    # An adapted step always mixes within a mode, though the features' variance may lie between
    # modes. Waiting would not renew that part, so it is left to the mode search.
    least_renewal: ClassVar[float] = 0.15

    def move(
        self, potential: Potential, cloud: Cloud, step_size: float, generator: torch.Generator
    ) -> Moved:
        """The gradients may be coarse, and U is exact. Velocities are in θ's units, σ·v."""
        steering, variance, positions = potential.coarse(), potential.prior_std**2, cloud.positions
        gradient = steering.data_gradient(*cloud)[1]
        curvature = positions.add(gradient, alpha=variance).square_().mean(0).div_(variance)
        angles = (step_size / curvature.clamp_(min=1)).sqrt_().clamp_(max=MAX_ANGLE)
        angles *= 1 - JITTER * uniform((1,), positions, generator)
        cos, sin = angles.cos(), angles.sin()
        velocity = normal(positions.shape, positions, generator).mul_(potential.prior_std)

        def total_energy(end: Cloud) -> Tensor:
            kinetic = torch.linalg.vecdot(velocity, velocity)
            return potential.energy(end).add_(kinetic, alpha=0.5 / variance)

        before = total_energy(cloud)
        for step in range(self.leapfrog_steps):
            velocity.addcmul_(angles, gradient, value=-variance * (1 if step else 0.5))
            turned = (cos * positions).addcmul_(sin, velocity)
            velocity.mul_(cos).addcmul_(sin, positions, value=-1)
            positions = turned
            # Both ends of a move take their gradient from exact features, so that it reverses.
            exact = step == self.leapfrog_steps - 1 and steering is not potential
            known = potential.cloud(positions).features if exact else None
            proposal, gradient = steering.data_gradient(positions, known)
        velocity.addcmul_(angles, gradient, value=-variance / 2)
        if steering is not potential:
            potential.work += steering.work
        chances = (before - total_energy(proposal)).clamp_(max=0).exp_()
        accepted = uniform(chances.shape, chances, generator) < chances
        return Moved(positions.where(accepted[:, None], cloud.positions), chances.mean())

    def adapt(self, step_size: float, acceptance: float) -> float:
        factor = math.exp(ADAPTATION_RATE * (acceptance - TARGET_ACCEPTANCE))
        return min(step_size * factor, MAX_STEP_SIZE)
