"""Finds a mode of p[g] that the particles have lost or starved, and brings them there.

Moves rarely cross between modes, so the modes' masses rest on the weights, whose errors add up
over a run. The gap's first term cannot see that. But a mode's mass under p[g] is exp(−F), where
its free energy F is its mean U less its entropy. So if the particles' F is far above that of some
group of scouts, the particles do not stand for p[g].
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.duals.newton_system import NewtonSystem
from torch_psdca.potential import Cloud
from torch_psdca.problem import Problem
from torch_psdca.scouts import Scouts
from torch_psdca.state import State
from torch_psdca.weights import Weights

SETTLING_MOVES = 8  # Fewer mistake a particle's lucky moment for a deep mode.
MEASURED_MOVES = 5  # More average the noise better, at a cost in every look.
MARGIN = 3.0  # In nats. Modes that are right can differ by the log of their masses' ratio.
NOISE_MARGIN = 5.5  # Times √(p/scouts). Less catches milder faults, and chases more noise.
BORN = 0.1  # The mass given to a found mode. The next re-weightings correct it either way.
CG_STEPS = 10  # Fewer disturb the modes' shapes, and more fit the particles' noise.


class Finding(NamedTuple):
    """A group of scouts, and how far its free energy is under the particles', in nats."""

    cloud: Cloud
    excess: float

    @property
    def noise(self) -> float:
        """The excess that chance alone stays under."""
        count, width = self.cloud.positions.shape
        return NOISE_MARGIN * math.sqrt(width / count)

    @property
    def margin(self) -> float:
        """The excess that particles which stand for p[g] stay under."""
        return MARGIN + self.noise


def search(scouts: Scouts, cloud: Cloud, weights: Weights, pool: Cloud, count: int) -> Finding:
    """Compare `count` scouts from the lowest of `pool` with as many fair draws from `cloud`."""
    # Drawing in the order of U gives every mode its share of so small a sample.
    order = scouts.potential.energy(cloud).argsort()
    fair = order[Weights(weights.log[order]).select(count, scouts.generator)]
    _, fair_energy, fair_slopes = _measure(scouts, cloud.take(fair))

    lowest = scouts.potential.energy(pool).argsort()[: count // 2]
    twice = lowest[torch.arange(count, device=lowest.device) % len(lowest)]
    best, energy, slopes = _measure(scouts, pool.take(twice))

    scale = torch.cat([fair_slopes, slopes]).mean(0)
    entropy_lost = _entropy(fair_slopes / scale) - _entropy(slopes / scale)
    return Finding(best, float(fair_energy - energy - entropy_lost))


def rescue(
    problem: Problem, state: State, finding: Finding, lr: float, generator: torch.Generator
) -> State:
    """Give birth to particles in the found mode, and raise its U by the excess.

    Births alone would not last: g is fitted to the present masses, so the next re-weighting would
    restore them. The weights must therefore not follow this change of g. It is the Newton step for
    the mode's pull on the predictions, which shifts the mode's level and hardly bends any mode.
    """
    born, old, count = finding.cloud, state.cloud, state.active
    equal = Weights.equal(len(born.positions), generator.device)
    cloud = old.joined(born)
    weights = Weights(
        torch.cat([state.weights.log + math.log1p(-BORN), equal.log + math.log(BORN)])
    )
    pull = born.features.combine(equal.values) - old.features.combine(state.weights.values)
    system = NewtonSystem(problem, cloud.features, weights, problem.targets, 1.0)
    direction = system.response(pull, CG_STEPS)
    # At most the change that giving the mode all the mass would make.
    length = (finding.excess / (problem.coupling * (direction * pull).sum())).clamp(
        max=system.root.times(system.root.transposed(pull)).norm() / direction.norm()
    )
    duals = state.duals + min(lr, 1) * (length * direction).nan_to_num()
    return replace(
        state,
        cloud=cloud.take(weights.select(count, generator)),
        weights=Weights.equal(count, generator.device),
        duals=problem.loss.project(duals, problem.targets),
    )


def _measure(scouts: Scouts, cloud: Cloud) -> tuple[Cloud, Tensor, Tensor]:
    """The settled cloud, its mean U, and its (∂_j U)² at each measured move."""
    cloud = scouts.move(cloud, SETTLING_MOVES)
    energies, slopes = [], []
    for _ in range(MEASURED_MOVES):
        cloud = scouts.move(cloud)
        energies.append(scouts.potential.energy(cloud))
        slopes.append(scouts.potential.gradient(*cloud)[1].square())
    return cloud, torch.cat(energies).mean(), torch.cat(slopes)


def _entropy(slopes: Tensor) -> Tensor:
    """−(p/2)·log κ, up to a constant: that of a round Gaussian, whose κ is its mean (∂_j U)²."""
    return -slopes.shape[1] / 2 * slopes.mean(1).log().mean()
