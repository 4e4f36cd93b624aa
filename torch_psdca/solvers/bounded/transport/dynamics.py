"""Langevin steps in which the duals are solved against the particles' motion.

The particles have equal weights, and take BAOAB steps under the duals

    g + δ,  where  δ = (ρ·I + ℓ″·K̃)⁻¹·(ℓ′(f) + its last change − g).

K̃ says how a kick moves f, so δ is the kick that would bring ℓ′(f) to g + δ in one step. Each step
then adds a share of δ to g. So on average g = ℓ′(f), however rough K̃ is.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.records import ByParticle, ByRow, Working
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded import sharded
from torch_psdca.solvers.bounded.state import BoundedEpoch
from torch_psdca.solvers.bounded.transport.metric import Metric

# The friction is this share of a motion's frequency, and at least so many times the prior's. Less
# of either mixes sooner.
FRICTION = 0.6
LEAST_FRICTION = 1.5
# A step's friction is at least this times the share of δ that g takes. Less lets g overshoot.
DUAL_DAMPING = 0.7


class Motion(NamedTuple):
    """`size` particles move, of which this rank holds its share. Velocities are in θ's units.

    Attributes:
        trend: The last step's change of ℓ′(f).
        stiffness: A particle's own curvature in each direction, over the prior's, `[p]`.
        offset: f in full precision, less f as coarse features give it.
        metric: None if it has to be built. It also has to once the `steps` so far reach `expiry`.
        pace: A factor on the steps, up to 1. It falls when they heat the particles.
        energy: The loss plus the λ1 term, in nats.
    """

    size: int
    positions: ByParticle
    velocity: ByParticle
    trend: ByRow
    stiffness: Working
    offset: ByRow
    metric: Metric | None = None
    steps: int = 0
    expiry: int = 0
    pace: float = 1.0
    energy: float = math.inf


class Course(NamedTuple):
    """The motion, duals and exact features after some steps, with their sums of f and f²."""

    motion: Motion
    duals: Tensor
    features: FeatureSet
    total: Tensor
    squares: Tensor


class _Thermostat:
    """Friction and noise, which give the velocities the prior's variance."""

    def __init__(
        self, friction: Tensor, std: float, like: Tensor, generator: torch.Generator
    ) -> None:
        # Noise that sums to zero leaves each particle's law as it is, and steadies their mean.
        count = len(like)
        self._is_centred = count > 1
        lost_by_centring = count / (count - 1) if self._is_centred else 1
        self._kept = (-friction).exp()
        self._noise = std * ((1 - self._kept.square()) * lost_by_centring).sqrt()
        self._draws = torch.empty_like(like)
        self._generator = generator

    def apply_(self, velocity: Tensor) -> None:
        draws = self._draws.normal_(generator=self._generator)
        if self._is_centred:
            draws.sub_(draws.mean(0))
        velocity.mul_(self._kept).addcmul_(self._noise, draws)


def advance(
    epoch: BoundedEpoch, motion: Motion, metric: Metric, duals: Tensor, lengths: Tensor, count: int
) -> Course:
    """Take `count` steps, of these `lengths` in each direction."""
    problem = epoch.problem
    loss = problem.loss
    steering = problem.feature_map.coarse
    is_coarse = steering is not problem.feature_map
    offset = motion.offset if is_coarse else torch.zeros_like(motion.offset)
    equal_weights = duals.new_full((motion.size,), 1 / motion.size)

    def predict(features: FeatureSet) -> Tensor:
        return sharded.of_all_ranks(epoch.ranks, features, motion.size).combine(equal_weights)

    angles = lengths * motion.stiffness.sqrt()
    friction = (FRICTION * angles).maximum(LEAST_FRICTION * lengths)
    friction = friction.clamp(min=DUAL_DAMPING * metric.gain)
    generator = epoch.ranks.own_stream(epoch.generator, use=1)
    thermostat = _Thermostat(friction, problem.prior_std, motion.velocity, generator)
    half_lengths = lengths / 2
    gain = min(epoch.lr, 1) * metric.gain

    positions = motion.positions.clone()
    velocity = motion.velocity.clone()
    duals = duals.clone()
    trend = motion.trend
    total = torch.zeros_like(duals)
    squares = torch.zeros_like(duals)
    features = problem.coarse.cloud(motion.positions).features
    predictions = predict(features) + offset
    slopes = loss.derivative(predictions)
    for step in range(count):
        change = metric.solve(slopes + trend - duals)
        forces = (duals + change).mul_(problem.coupling * problem.prior_std**2).to(positions.dtype)
        duals.add_(change, alpha=gain)

        _, gradient = steering.gradient(positions, forces, features)
        velocity.addcmul_(lengths, gradient.add_(positions), value=-1)
        positions.addcmul_(half_lengths, velocity)
        thermostat.apply_(velocity)
        positions.addcmul_(half_lengths, velocity)

        # The first features are the problem's own, and must not be overwritten.
        features = steering.features(positions, reuse=None if step == 0 else features)
        predictions = predict(features) + offset
        total += predictions
        squares.addcmul_(predictions, predictions)
        previous_slopes = slopes
        slopes = loss.derivative(predictions)
        trend = slopes - previous_slopes
    if is_coarse:
        features = problem.feature_map.features(positions, reuse=features)
        offset = offset + predict(features) - predictions
    return Course(
        motion=motion._replace(positions=positions, velocity=velocity, trend=trend, offset=offset),
        duals=loss.project(duals),
        features=features,
        total=total,
        squares=squares,
    )
