"""A fast start for a run that is far from its optimum.

The weights can follow g only a nat or so in an epoch. So at first g is tied to ℓ′(f) instead, and
the particles follow mean-field Langevin dynamics, with momentum and a mass for each direction. That
is biased and noisy, so it only brings them near. Particle-SDCA does the rest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.chunks import unchunked
from torch_psdca.duals.newton_system import NewtonSystem
from torch_psdca.feature_maps import ClosedForm
from torch_psdca.potential import Cloud, Potential
from torch_psdca.problem import Problem
from torch_psdca.randomness import normal
from torch_psdca.weights import Weights

FAR = 300.0  # The first gap, in nats. From nearer than this the weights travel as fast.
NOISY = 200.0  # The first floor, in nats. Above this, g = ℓ′(f) is too noisy to start from.
NARROW = 16  # With no more parameters than this, the weights alone end nearer the optimum.

STEPS = 8  # In an epoch. More spend less on its bookkeeping, and adapt the masses later.
ANGLE = 0.9  # A step's turn in the stiffest known motion. More risks one that was not foreseen.
FRICTION = 0.6  # The least. More calms stiff motions sooner, and slows the soft ones.
LEVEL = 1.0  # In deviations of the energy's noise. More hands over sooner.
LEVEL_EPOCHS = 4  # Fewer hand over sooner, with the modes' masses further off.
MAX_EPOCHS = 30  # More see a slow descent through, and waste more on one that cannot settle.

SETTLING_EPOCHS = 2  # Before masses shift. Fewer weigh particles that are still on their way.
TEMPERATURE = 2.0  # In thermal deviations of U. Less shifts the masses sooner, and adds noise.
SPREAD = 0.7  # Of the log-weights' change, at most. More can wipe out a mode at once.
CG_STEPS = 5  # More foresee better how g answers a shift of the masses.


class Descent(NamedTuple):
    """`velocity` is `[M, p]`, and `stiffness`, `[p]`, a particle's own curvature as last measured.

    `energy` is the loss plus the λ1 term, in nats. `level_epochs` left it unchanged but for noise.
    """

    velocity: Tensor
    stiffness: Tensor
    energy: float
    level_epochs: int

    def to(self, like: Tensor) -> "Descent":
        return self._replace(velocity=self.velocity.to(like), stiffness=self.stiffness.to(like))


def begin(problem: Problem, cloud: Cloud, gap: float, floor: float) -> Descent | None:
    """A descent from these prior draws, if it suits the problem. Only the tanh neuron has one."""
    feature_map, positions = unchunked(problem.feature_map), cloud.positions
    if not isinstance(feature_map, ClosedForm) or feature_map.tail_width:
        return None
    if (
        feature_map.width <= NARROW
        or gap < FAR * problem.lambda2
        or floor > NOISY * problem.lambda2
    ):
        return None
    return Descent(torch.zeros_like(positions), torch.zeros_like(positions[0]), math.inf, 0)


def advance(
    problem: Problem, cloud: Cloud, weights: Weights, descent: Descent, generator: torch.Generator
) -> tuple[Cloud, Tensor, Descent]:
    """One epoch's steps. The new duals are the mean of ℓ′(f) over the later half of them."""
    feature_map, loss, targets = problem.feature_map, problem.loss, problem.targets
    (positions, features), velocity = cloud, descent.velocity.clone()
    predictions = features.combine(weights.values)

    decay = 2 * problem.lambda1
    collective = _collective_stiffness(problem, cloud, weights, predictions)
    mass = collective.maximum(descent.stiffness) + decay
    reach = ANGLE * mass.rsqrt()
    # Near critical damping for the weight decay, which is the softest motion.
    kept = (-ANGLE * (2 * decay / mass).sqrt().clamp(min=FRICTION)).exp()
    noise = (problem.lambda2 * (1 - kept.square())).sqrt()

    slopes = [loss.derivative(predictions, targets)]
    trail: list[tuple[Tensor, Tensor]] = []
    for _ in range(STEPS):
        scaled = (slopes[-1] / problem.rows).to(positions.dtype)
        _, gradient = feature_map.gradient(positions, scaled, features)
        trail = [*trail[-1:], (positions, gradient)]
        velocity.addcmul_(reach, gradient.add(positions, alpha=decay), value=-1)
        positions = positions.addcmul(reach, velocity, value=0.5)
        velocity.mul_(kept).addcmul_(noise, normal(velocity.shape, velocity, generator))
        positions.addcmul_(reach, velocity, value=0.5)
        features = feature_map.features(positions)
        predictions = features.combine(weights.values)
        slopes.append(loss.derivative(predictions, targets))

    travel, change = ((new - old).square().sum(0) for old, new in zip(*trail, strict=True))
    stiffness = (change / travel).sqrt().nan_to_num(0, 0)
    cloud = cloud._replace(positions=positions, features=features)
    norms = weights.values @ cloud.norms().double().square()
    energy = float(loss.value(predictions, targets).mean() + problem.lambda1 * norms)
    energy /= problem.lambda2
    level = abs(energy - descent.energy) < LEVEL * math.sqrt(feature_map.width / len(weights))
    duals = loss.project(torch.stack(slopes[STEPS // 2 + 1 :]).mean(0), targets)
    descent = Descent(velocity, stiffness, energy, descent.level_epochs + level)
    return cloud, duals, descent


def shift_masses(
    problem: Problem, cloud: Cloud, weights: Weights, duals: Tensor
) -> tuple[Weights, Tensor]:
    """Shift mass to the modes with the lower U, and g with it.

    The dynamics hardly cross between modes, and Particle-SDCA keeps whatever error their masses
    have when it takes over. So weigh each particle by exp(−U/T), at a temperature T that hides the
    spread of U within a mode. U is that of the new g, or the masses would overshoot.
    """
    temperature = TEMPERATURE * math.sqrt(problem.feature_map.width / 2)
    energy = Potential(problem, duals).energy(cloud).double() / temperature
    pull = cloud.features.combine(weights.values * (weights.values @ energy - energy))
    system = NewtonSystem(problem, cloud.features, weights, problem.targets, 1 / temperature)
    change = system.response(pull, CG_STEPS)
    energy += problem.coupling / temperature * cloud.features.pair(change)
    spread = (weights.values @ (energy - weights.values @ energy).square()).sqrt()
    length = (SPREAD / spread).clamp(max=1)
    duals = problem.loss.project(duals + length * change, problem.targets)
    return weights.tilted(length * energy), duals


def arrived(descent: Descent, epoch: int) -> bool:
    return descent.level_epochs >= LEVEL_EPOCHS or epoch >= MAX_EPOCHS


def _collective_stiffness(
    problem: Problem, cloud: Cloud, weights: Weights, predictions: Tensor
) -> Tensor:
    """The loss's curvature against shifting all particles alike, in each direction, `[p]`."""
    feature_map = problem.feature_map
    squares = cloud.features.mean_square(torch.full_like(weights.values, 1 / len(weights)))
    slopes = feature_map.scale - squares / feature_map.scale
    by_row = problem.loss.curvature(predictions, problem.targets) * slopes.square()
    return by_row[:, 0].to(feature_map.inputs.dtype) @ feature_map.inputs.square() / problem.rows
