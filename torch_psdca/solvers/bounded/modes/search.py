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

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.modes.annealing import Annealer

SETTLING_MOVES = 8  # Fewer mistake a particle's lucky moment for a deep mode.
MEASURED_MOVES = 5  # More average the noise better, at a cost in every search.
MARGIN = 3.0  # In nats. Modes that are right can differ by the log of their masses' ratio.
NOISE_MARGIN = 5.5  # Times √(p/chains). Less catches milder faults, and chases more noise.


class Finding(NamedTuple):
    """A group of chains, and how far its free energy is under the particles', in nats."""

    cloud: Cloud
    excess: float

    @property
    def margin(self) -> float:
        """The excess that particles which stand for p[g] stay under."""
        count, width = self.cloud.positions.shape
        return MARGIN + NOISE_MARGIN * math.sqrt(width / count)


def search(annealer: Annealer, cloud: Cloud, weights: Weights, fresh: Cloud, count: int) -> Finding:
    """Compare `count` chains from the lowest of both with as many fair draws from `cloud`."""
    # Drawing in the order of U gives every mode its share of so small a sample.
    order = annealer.potential.energy(cloud).argsort()
    fair = order[Weights(weights.log[order]).select(count, annealer.generator)]
    _, fair_energy, fair_slopes = _measure(annealer, cloud.take(fair))

    pool = annealer.potential.cloud(
        torch.cat([cloud.positions[order[: count // 2]], fresh.positions])
    )
    lowest = annealer.potential.energy(pool).argsort()[: count // 2]
    twice = lowest[torch.arange(count, device=lowest.device) % len(lowest)]
    best, energy, slopes = _measure(annealer, pool.take(twice))

    scale = torch.cat([fair_slopes, slopes]).mean(0)
    entropy_lost = _entropy(fair_slopes / scale) - _entropy(slopes / scale)
    return Finding(best, float(fair_energy - energy - entropy_lost))


def _measure(annealer: Annealer, cloud: Cloud) -> tuple[Cloud, Tensor, Tensor]:
    """The settled cloud, its mean U, and its (∂_j U)² at each measured move."""
    cloud = annealer.move(cloud, SETTLING_MOVES)
    energies, slopes = [], []
    for _ in range(MEASURED_MOVES):
        cloud = annealer.move(cloud)
        energies.append(annealer.potential.energy(cloud))
        slopes.append(annealer.potential.gradient(*cloud)[1].square())
    return cloud, torch.cat(energies).mean(), torch.cat(slopes)


def _entropy(slopes: Tensor) -> Tensor:
    """−(p/2)·log κ, up to a constant: that of a round Gaussian, whose κ is its mean (∂_j U)²."""
    return -slopes.shape[1] / 2 * slopes.mean(1).log().mean()
