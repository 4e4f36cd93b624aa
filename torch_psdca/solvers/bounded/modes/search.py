"""Finds a mode of p[g] that the particles have lost or starved.

Moves rarely cross between modes, so the modes' masses rest on the weights, whose errors add up
over a run. The gap's first term cannot see that. But a mode's mass under p[g] is exp(−F), where
its free energy F is its mean U less its entropy. So if the particles' F is far above that of some
group of chains, the particles do not stand for p[g].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import Proportional
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.problem import Cloud

MEASURED_CHAINS = Proportional(1 / 32, least=8, most=32)  # In a group, by the number of particles.
SETTLING_MOVES = 8  # Before a group is measured. Fewer mistake a lucky moment for a deep mode.
MEASURED_MOVES = 5  # More average the noise better, at a cost in every search.
MARGIN = 3.0  # Modes that are right can differ by so many nats: the log of their masses' ratio.
NOISE_MARGIN = 5.5  # Noise adds this times √(p/chains). Less catches milder faults, and more noise.


class Finding(NamedTuple):
    """A group of chains, and how far its free energy is under the particles', in nats."""

    cloud: Cloud
    excess: float

    @property
    def margin(self) -> float:
        """The excess that particles which stand for p[g] stay under."""
        count, width = self.cloud.positions.shape
        return MARGIN + NOISE_MARGIN * math.sqrt(width / count)

    @property
    def is_beyond_margin(self) -> bool:
        return self.excess > self.margin


def search(annealer: Annealer, cloud: Cloud, weights: Weights, fresh: Cloud, count: int) -> Finding:
    """Compare `count` chains from the lowest of both with as many fair draws from `cloud`."""
    potential = annealer.potential
    # Drawing in the order of U gives every mode its share of so small a sample.
    order = potential.energy(cloud).argsort()
    drawn = order[Weights(weights.log[order]).select(count, annealer.generator)]
    fair = _measure(annealer, cloud.take(drawn))

    own_lowest = cloud.positions[order[: count // 2]]
    candidates = potential.cloud(torch.cat([own_lowest, fresh.positions]))
    lowest = potential.energy(candidates).argsort()[: count // 2]
    each_twice = lowest[torch.arange(count, device=lowest.device) % len(lowest)]
    best = _measure(annealer, candidates.take(each_twice))

    units = torch.cat([fair.square_slopes, best.square_slopes]).mean(0)
    entropy_lost = _entropy(fair.square_slopes / units) - _entropy(best.square_slopes / units)
    return Finding(best.cloud, excess=float(fair.energy - best.energy - entropy_lost))


class _Group(NamedTuple):
    """Settled chains, their mean U, and their (∂_j U)² at each measured move."""

    cloud: Cloud
    energy: Tensor
    square_slopes: Tensor


def _measure(annealer: Annealer, cloud: Cloud) -> _Group:
    cloud = annealer.move(cloud, SETTLING_MOVES)
    energies = []
    square_slopes = []
    for _ in range(MEASURED_MOVES):
        cloud = annealer.move(cloud)
        energies.append(annealer.potential.energy(cloud))
        _, gradient = annealer.potential.gradient(cloud.positions, cloud.features)
        square_slopes.append(gradient.square())
    return _Group(cloud, torch.cat(energies).mean(), torch.cat(square_slopes))


def _entropy(square_slopes: Tensor) -> Tensor:
    """−(p/2)·log κ, up to a constant: that of a round Gaussian, whose κ is its mean (∂_j U)²."""
    return -square_slopes.shape[1] / 2 * square_slopes.mean(1).log().mean()
